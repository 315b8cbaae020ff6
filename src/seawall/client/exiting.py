"""Writes counters' pending counts when the process exits.

`atexit` is not enough. The children of Celery, multiprocessing, RQ and socketserver end with `os._exit`, which runs no
hook at all. So once a process has something to write, `os._exit` is wrapped to write it first.
"""

import atexit
import functools
import os
from collections.abc import Callable
from time import monotonic
from typing import NoReturn

EXIT_TIMEOUT_S = 2.0

Flush = Callable[[float], None]
"""Blocks for up to that many seconds, on whichever thread is exiting."""

_flushes: set[Flush] = set()


def register(flush: Flush) -> None:
    _install()
    _flushes.add(flush)


def unregister(flush: Flush) -> None:
    _flushes.discard(flush)


def _flush_all() -> None:
    deadline = monotonic() + EXIT_TIMEOUT_S
    for flush in _flushes.copy():
        flush(max(0.01, deadline - monotonic()))


@functools.cache
def _install() -> None:
    exit_at_once = os._exit

    @functools.wraps(exit_at_once)
    def flush_and_exit(status: int) -> NoReturn:
        try:
            _flush_all()
        finally:
            exit_at_once(status)

    os._exit = flush_and_exit
    atexit.register(_flush_all)
    os.register_at_fork(after_in_child=_flushes.clear)  # those are the parent's to write
