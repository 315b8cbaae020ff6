"""Blocking reads and writes on files, pipes and terminals, kept off the event loop.

Other processes share these descriptors, so they cannot be made non-blocking. Each gets a daemon thread instead. An
executor's thread that was blocked for ever would keep the process from ending.
"""

import asyncio
import os
import select
import stat
import sys
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from seawall.base.tasks import call_from_thread


def fill_standard_descriptors() -> None:
    """Opens /dev/null on any of descriptors 0, 1 and 2 that is closed.

    Otherwise a socket would get that number, and libuv would abort on closing it. Input and output are opened in the
    wrong direction, so that using them still fails and no data is silently lost.
    """
    for number, mode in enumerate((os.O_WRONLY, os.O_RDONLY, os.O_WRONLY)):
        try:
            os.fstat(number)
        except OSError:
            os.set_inheritable(os.open(os.devnull, mode), True)
    if sys.stderr is None:
        sys.stderr = os.fdopen(2, "w", errors="backslashreplace", closefd=False)


class Descriptor:
    """Awaitable I/O on one file descriptor. Await each call before making the next."""

    def __init__(self, number: int) -> None:
        self._number = number
        self._loop = asyncio.get_running_loop()
        self._calls: SimpleQueue[tuple[Callable[[Any], Any], Any, asyncio.Future[Any]]] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._poll = select.poll()
        self._poll.register(number, select.POLLOUT)
        mode = os.fstat(number).st_mode
        self._is_pipe, self._is_file = stat.S_ISFIFO(mode), stat.S_ISREG(mode)

    @property
    def reader_left(self) -> bool:
        return self._is_pipe and bool(self._events() & (select.POLLERR | select.POLLHUP))

    def read(self, size: int) -> asyncio.Future[bytes]:
        """Reads up to `size` bytes, as soon as there are any. The result is empty at the end of the input."""
        return self._call(self._read, size)

    def write(self, data: bytes) -> asyncio.Future[None]:
        return self._call(self._write, data)

    def write_at_once(self, data: bytes) -> bool:
        """Writes a little data without the thread, to a file or a pipe that has room.

        Returns false, having written nothing, if the write might block.
        """
        if len(data) > select.PIPE_BUF or not (self._is_file or (self._is_pipe and self._events() == select.POLLOUT)):
            return False
        self._write(data)
        return True

    def _events(self) -> int:
        return sum(events for _, events in self._poll.poll(0))

    def _read(self, size: int) -> bytes:
        while True:
            try:
                return os.read(self._number, size)
            except BlockingIOError:  # another process made it non-blocking
                select.select([self._number], [], [])

    def _write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[os.write(self._number, rest) :]
            except BlockingIOError:
                select.select([], [self._number], [])

    def _call(self, function: Callable[[Any], Any], argument: Any) -> asyncio.Future[Any]:
        if not self._thread.ident:
            self._thread.start()
        answer = self._loop.create_future()
        self._calls.put((function, argument, answer))
        return answer

    def _serve(self) -> None:
        while True:
            function, argument, answer = self._calls.get()
            try:
                outcome = function(argument)
            except Exception as error:
                outcome = error
            call_from_thread(self._loop, _settle, answer, outcome)


def _settle(answer: asyncio.Future[Any], outcome: Any) -> None:
    if not answer.done():
        (answer.set_exception if isinstance(outcome, Exception) else answer.set_result)(outcome)
