"""A counter without `await`."""

from seawall.base.quantities import Duration
from seawall.sync.runner import Runner


class Counter:
    def __init__(self, runner: Runner, name: str) -> None:
        self.name = name
        self._runner, self._worker = runner, runner.worker
        self._inner = self._worker.fabric.counter(name)

    def add(self, key: str | int, amount: int = 1) -> None:
        if self._worker.inherited:
            self._reopen()
        self._inner.add(key, amount)

    def get(self, key: str | int, *, timeout: Duration | None = None) -> int:
        self._reopen()
        return self._worker.call(lambda: self._inner.get(key, timeout=timeout))

    def flush(self, *, timeout: Duration | None = None) -> None:
        self._reopen()
        self._worker.call(lambda: self._inner.flush(timeout=timeout))

    def _reopen(self) -> None:
        """What the parent had added before a fork is for the parent to write."""
        worker = self._runner.worker
        self._inner = worker.fabric.counter(self.name)
        self._worker = worker
