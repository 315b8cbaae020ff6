"""A shared limit without `await`."""

from seawall.admission.rate.rates import Verdict
from seawall.base.quantities import Duration
from seawall.client.primitives import limiter
from seawall.client.primitives.limiter import Key, RateLimit
from seawall.sync.runner import Runner


class Limiter:
    def __init__(self, runner: Runner, name: str, rate: str, burst: int | None) -> None:
        RateLimit(name, rate, burst, None)  # refuses a bad name or rate now
        self.name = name
        self._runner, self._rate, self._burst = runner, rate, burst

    @property
    def _inner(self) -> limiter.Limiter:
        return self._runner.worker.fabric.limiter(self.name, self._rate, burst=self._burst)

    def check(self, key: Key = "", *, cost: int = 1) -> Verdict:
        return self._runner.worker.call(lambda: self._inner.check(key, cost=cost))

    def wait(self, key: Key = "", *, cost: int = 1, timeout: Duration | None = None) -> None:
        self._runner.worker.call(lambda: self._inner.wait(key, cost=cost, timeout=timeout))
