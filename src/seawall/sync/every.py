"""A job's ticks without `await`."""

import contextlib
import threading
from functools import partial
from typing import Self

from seawall.base.quantities import Duration
from seawall.base.tasks import call_from_thread
from seawall.client.primitives.every import Job, Tick
from seawall.errors import Closed
from seawall.sync.runner import Runner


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
