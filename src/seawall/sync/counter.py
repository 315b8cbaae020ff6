"""A counter without `await`."""

from seawall.base.quantities import Duration
from seawall.sync.runner import Runner


class Counter:
    """Counts that add up in this process, and are written each second to the map of the same name."""

    def __init__(self, runner: Runner, name: str) -> None:
        self.name = name
        self._runner, self._worker = runner, runner.worker
        self._inner = self._worker.fabric.counter(name)

    def add(self, key: str | int, amount: int = 1) -> None:
        """Adds to the key's count. It never waits, and may be called from any thread."""
        if self._worker.inherited:
            self._reopen()
        self._inner.add(key, amount)

    def get(self, key: str | int, *, timeout: Duration | None = None) -> int:
        """Returns the stored count plus what this process has yet to write. It lacks what others have yet to write."""
        self._reopen()
        return self._worker.call(lambda: self._inner.get(key, timeout=timeout))

    def flush(self, *, timeout: Duration | None = None) -> None:
        """Returns once everything added before the call is stored. Raises if no write is answered for `timeout`.

        Counts that could not be written are kept, and tried again.
        """
        self._reopen()
        self._worker.call(lambda: self._inner.flush(timeout=timeout))

    def _reopen(self) -> None:
        """After a fork, switches to the child's own counter. Counts added before it are for the parent to write."""
        worker = self._runner.worker
        self._inner = worker.fabric.counter(self.name)
        self._worker = worker
