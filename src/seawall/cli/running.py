"""Runs a command's coroutine. A signal or a closed pipe cancels it, so that it cleans up and ends quietly."""

import asyncio
import contextlib
import logging
import signal
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

import typer
import uvloop

from seawall.base import signals
from seawall.cli.display.terminal import say
from seawall.errors import Error

STOP_WITHIN_S = 4.0


def run(work: Coroutine[Any, Any, None], stop_within_s: float = STOP_WITHIN_S) -> None:
    """Runs a command. After a signal the process ends within `stop_within_s`, even if a node or a pipe blocks it."""
    # Only a failed background task is shown. A command that wants more shows it itself, without blocking the loop.
    failures = logging.StreamHandler()
    failures.addFilter(lambda record: record.exc_info is not None and record.levelno >= logging.ERROR)
    logging.getLogger("seawall").addHandler(failures)
    if status := uvloop.run(_until_stopped(work, stop_within_s)):
        raise typer.Exit(status)


def on_stop_signal(stop: Callable[[int], None]) -> None:
    """Calls `stop` with a stop signal's number. It is for a command that has its own loop and its own time limit."""
    for number in _stop_signals():
        asyncio.get_running_loop().add_signal_handler(number, stop, number)


@contextlib.contextmanager
def saying_how_far(so_far: Callable[[], str]) -> Iterator[None]:
    """If an error or a signal ends the block, tells the user how much was done, in the words of `so_far`."""
    try:
        yield
    except Error as error:
        error.add_note(so_far())
        raise
    except asyncio.CancelledError:
        say(f"Stopped: {so_far()}")
        raise


def _stop_signals() -> list[int]:
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([] if under_nohup else [signal.SIGHUP])]


async def _until_stopped(work: Coroutine[Any, Any, None], stop_within_s: float) -> int:
    loop, deadline = asyncio.get_running_loop(), signals.Deadline()
    task, status = asyncio.create_task(work), 0

    def stop(number: int) -> None:
        nonlocal status
        status = 128 + number
        if not deadline.is_set:
            deadline.set(stop_within_s, status, lambda: say(f"Stopped: gave up a clean end after {stop_within_s:g} s"))
        loop.call_soon_threadsafe(task.cancel)

    with signals.handled_on_a_thread(_stop_signals(), stop):
        await asyncio.wait([task])
    if task.cancelled():
        if not status:
            raise Error("the command was cancelled from within, before it had finished")
    elif not isinstance(task.exception(), BrokenPipeError):
        task.result()
    return status
