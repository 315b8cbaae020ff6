"""Counters, shared limits and a job's ticks, without `await`."""

import contextlib
import threading
from functools import partial
from typing import Self

from seawall.admission.rate.rates import Verdict
from seawall.base.quantities import Duration
from seawall.base.tasks import call_from_thread
from seawall.client.primitives import limiter
from seawall.client.primitives.every import Job, Tick
from seawall.errors import Closed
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


class Limiter:
    """A rate limit for each caller, from `Fabric.limiter`. Limiters of one name share their counts across processes."""

    def __init__(self, runner: Runner, name: str, rate: str, burst: int | None) -> None:
        limiter.RateLimit(name, rate, burst, None)  # refuses a bad name or rate now
        self.name = name
        self._runner, self._rate, self._burst = runner, rate, burst

    @property
    def _inner(self) -> limiter.Limiter:
        return self._runner.worker.fabric.limiter(self.name, self._rate, burst=self._burst)

    def check(self, key: limiter.Key = "", *, cost: int = 1) -> Verdict:
        """Counts a call by the caller `key` if it is within the limit, and returns a verdict that is true if so.

        It answers within a quarter of a second. If the fabric does not, this process judges alone.
        """
        return self._runner.worker.call(lambda: self._inner.check(key, cost=cost))

    def wait(self, key: limiter.Key = "", *, cost: int = 1, timeout: Duration | None = None) -> None:
        """Waits for this call's turn. Calls are spaced evenly, unless the limiter was given a burst.

        If the turn is more than `timeout` away, it raises `Overloaded` at once and counts nothing.
        """
        self._runner.worker.call(lambda: self._inner.wait(key, cost=cost, timeout=timeout))


class Ticks:
    """The ticks that this process is to run. A run ends when the next tick is asked for, or the loop is left."""

    def __init__(self, runner: Runner, name: str, period: Duration, lease: Duration) -> None:
        self._job: Job | None = None
        self._runner, self._worker = runner, runner.worker
        session = self._worker.fabric.session()
        assert session
        self._job = Job(session, name, period, lease)

    def close(self) -> None:
        """Ends the run, and takes no more ticks."""
        self._stop(finished=True)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Tick:
        assert self._job
        try:
            if tick := self._worker.call(partial(self._job.next, threading.current_thread())):
                return tick
        except Closed:
            if self._worker.inherited:
                raise
        raise StopIteration

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        self._stop(finished=kind is None or issubclass(kind, Exception))

    def __del__(self) -> None:
        if self._job and not self._worker.inherited:
            call_from_thread(self._job.session.loop, self._job.stop, True)

    def _stop(self, finished: bool) -> None:
        async def stop() -> None:
            if self._job:
                self._job.stop(finished)

        with contextlib.suppress(Closed):
            self._worker.call(stop)
