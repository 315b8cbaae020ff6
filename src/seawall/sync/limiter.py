"""A shared limit without `await`."""

from seawall.admission.rate.rates import Verdict
from seawall.base.quantities import Duration
from seawall.client.primitives import limiter
from seawall.client.primitives.limiter import Key, RateLimit
from seawall.sync.runner import Runner


class Limiter:
    """A rate limit for each caller, from `Fabric.limiter`. Limiters of one name share their counts across processes."""

    def __init__(self, runner: Runner, name: str, rate: str, burst: int | None) -> None:
        RateLimit(name, rate, burst, None)  # refuses a bad name or rate now
        self.name = name
        self._runner, self._rate, self._burst = runner, rate, burst

    @property
    def _inner(self) -> limiter.Limiter:
        return self._runner.worker.fabric.limiter(self.name, self._rate, burst=self._burst)

    def check(self, key: Key = "", *, cost: int = 1) -> Verdict:
        """Counts a call by the caller `key` if it is within the limit, and returns a verdict that is true if so.

        It answers within a quarter of a second. If the fabric does not, this process judges alone.
        """
        return self._runner.worker.call(lambda: self._inner.check(key, cost=cost))

    def wait(self, key: Key = "", *, cost: int = 1, timeout: Duration | None = None) -> None:
        """Waits for this call's turn. Calls are spaced evenly, unless the limiter was given a burst.

        If the turn is more than `timeout` away, it raises `Overloaded` at once and counts nothing.
        """
        self._runner.worker.call(lambda: self._inner.wait(key, cost=cost, timeout=timeout))
