"""Writes counters' pending counts when the process exits.

`atexit` is not enough, because the children of multiprocessing and Celery end with `os._exit`. Each of those libraries
has a hook of its own, which is used if the application has imported the library.
"""

import atexit
import functools
import os
import sys
from collections.abc import Callable
from time import monotonic
from types import ModuleType

EXIT_TIMEOUT_S = 2.0

Flush = Callable[[float], None]
"""Writes pending counts on the exiting thread, and blocks for at most the given seconds."""

_flushes: set[Flush] = set()


def register(flush: Flush) -> None:
    """Has `flush` called when the process exits, unless it is unregistered first."""
    _hook_interpreter()
    if util := sys.modules.get("multiprocessing.util"):
        _hook_multiprocessing(util)
    if signals := sys.modules.get("celery.signals"):
        _hook_celery(signals)
    _flushes.add(flush)


def unregister(flush: Flush) -> None:
    _flushes.discard(flush)


def _flush_all(**signal_arguments: object) -> None:
    """Runs each flush once. Several hooks may call this in one exit, and only the first has work to do."""
    deadline = monotonic() + EXIT_TIMEOUT_S
    for flush in _flushes.copy():
        unregister(flush)
        flush(max(0.01, deadline - monotonic()))


@functools.cache
def _hook_interpreter() -> None:
    atexit.register(_flush_all)
    os.register_at_fork(after_in_child=_flushes.clear)  # those are the parent's to write


@functools.cache
def _hook_multiprocessing(util: ModuleType) -> None:
    def add_finalizer(callback: Callable[[], None]) -> None:
        util.Finalize(None, callback, exitpriority=1)

    add_finalizer(_flush_all)
    util.register_after_fork(_flush_all, add_finalizer)  # a child starts by dropping all finalizers


@functools.cache
def _hook_celery(signals: ModuleType) -> None:
    signals.worker_process_shutdown.connect(_flush_all)
