"""Runs an asyncio fabric on a private thread, so that heartbeats go on while the application blocks.

A thread does not survive a fork, and a socket must not be shared across one. So a child lets go of its parent's
connection, and opens its own when it first needs it.
"""

import asyncio
import contextlib
import os
import queue
import sys
import threading
import weakref
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from seawall.base.futures import resolve
from seawall.base.tasks import call_from_thread, spawn
from seawall.client.fabric import Fabric
from seawall.errors import Closed, Error

R = TypeVar("R")

Errand = Callable[[Callable[[], Any]], Awaitable[Any]]
"""Runs a function on the application's thread, which is waiting for the call, and gives its result to the loop."""


class Worker:
    """One process's thread, event loop and connection."""

    def __init__(self, fabric: Fabric, persist: bool) -> None:
        self.fabric = fabric
        self.inherited = False
        """Whether this is a forked child's copy of its parent's worker, and so cannot be used."""
        self._loop = asyncio.SelectorEventLoop()  # whatever the application's policy: uvloop's cannot be inherited
        self._stopping = False
        self._failure: Error | None = None  # from closing the fabric, for `stop` to raise
        self._finalisers: set[asyncio.Task[None]] = set()
        self._lock = threading.RLock()
        self._thread = threading.Thread(target=self._run, name="seawall", daemon=True)
        self._thread.start()
        try:
            self.call(lambda: fabric.open(persist))
        except BaseException:
            self.stop()
            raise

    def call(self, work: Callable[[], Awaitable[R]]) -> R:
        """Runs `work` on the loop, and blocks until it has a result."""
        return self.call_with_errands(lambda _: work())

    def submit(self, work: Callable[[], Awaitable[R]]) -> Future[R]:
        """Starts `work` on the loop, and returns a future that any thread can wait for."""

        async def run() -> R:
            return await work()

        if self.inherited:
            raise Closed("this was opened before the process forked: open it again in the child")
        with self._lock:
            if self._stopping:
                raise Closed("the fabric is closed")
            return asyncio.run_coroutine_threadsafe(run(), self._loop)

    def call_with_errands(self, work: Callable[[Errand], Awaitable[R]]) -> R:
        """Like `call`, but `work` can have this thread run functions meanwhile. An interrupt cancels `work`."""
        mail: queue.SimpleQueue[Any] = queue.SimpleQueue()

        async def errand(function: Callable[[], Any]) -> Any:
            answered = self._loop.create_future()
            mail.put((function, answered))
            try:
                return await answered
            finally:
                del answered

        outcome = self.submit(lambda: work(errand))
        outcome.add_done_callback(mail.put)
        try:
            while (letter := mail.get()) is not outcome:
                call_from_thread(self._loop, resolve, letter[1], letter[0]())
            if outcome.cancelled():
                raise Closed("the fabric was closed")
            result: R = outcome.result()
            return result
        except BaseException:
            outcome.cancel()
            raise
        finally:
            # These may hold an error whose traceback holds this frame, and so the value that was being written.
            del outcome
            letter = None

    def soon(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Starts `work` on the loop without waiting. It is for `__del__`, which may run on any thread."""

        def start() -> None:
            if not self._stopping:
                self._finalisers.add(task := spawn(work(), "closing what the application dropped"))
                task.add_done_callback(self._finalisers.discard)

        if not (self.inherited or self._stopping):
            call_from_thread(self._loop, start)

    def stop(self) -> None:
        """Closes the fabric and ends the thread. Raises any error from closing, unless called on that thread."""
        if self.inherited:
            return
        with self._lock:
            if not self._stopping:
                self._stopping = True
                if session := self.fabric.session():
                    session.closer = threading.current_thread()
                self._loop.call_soon_threadsafe(self._loop.stop)
        if threading.current_thread() is not self._thread:  # the collector may finalise a fabric on any thread
            self._thread.join()
            failure, self._failure = self._failure, None
            if failure:
                raise failure

    def _run(self) -> None:
        runner = asyncio.Runner(loop_factory=lambda: self._loop)
        try:
            runner.get_loop().run_forever()
            runner.run(self.fabric.close())
        except Error as error:
            self._failure = error
        finally:
            with contextlib.suppress(RuntimeError):  # its last step starts a thread, which Python 3.12 refuses at exit
                runner.close()


class Runner:
    """Holds this process's worker, and starts a new one in a forked child."""

    def __init__(self, connect: Callable[[], Fabric]) -> None:
        self._connect = connect
        self._lock = threading.Lock()
        self._closed = False
        self._worker = self._start(persist=False)
        _runners.add(self)

    @property
    def worker(self) -> Worker:
        if self._worker.inherited:
            with self._lock:
                if self._closed or self._worker.fabric.private:
                    raise Closed("the fabric is closed, or is a memory:// fabric of the parent process")
                if self._worker.inherited:
                    self._worker = self._start(persist=True)
        return self._worker

    def close(self) -> None:
        self._closed = True
        self._worker.stop()

    def forked(self) -> None:
        self._lock = threading.Lock()
        if not self._worker.inherited:
            self._worker.inherited = True
            self._worker.fabric.disown()

    def _start(self, persist: bool) -> Worker:
        worker = Worker(self._connect(), persist)
        if processes := sys.modules.get("multiprocessing.util"):  # whose children end with no `atexit`
            processes.Finalize(self, worker.stop, exitpriority=0)
        weakref.finalize(self, worker.stop)
        return worker


def _after_fork() -> None:
    for runner in _runners:
        runner.forked()


_runners: weakref.WeakSet[Runner] = weakref.WeakSet()
os.register_at_fork(after_in_child=_after_fork)
