"""Runs a command's coroutine. A signal or a closed pipe cancels it, so that it cleans up and ends quietly."""

import asyncio
import contextlib
import logging
import signal
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

import typer
import uvloop

from seawall.cli.terminal import say
from seawall.errors import Error


def run(work: Coroutine[Any, Any, None]) -> None:
    logging.getLogger("seawall").addHandler(logging.NullHandler())  # the last resort would write from the loop
    if status := uvloop.run(_until_stopped(work)):
        raise typer.Exit(status)


def on_stop_signal(stop: Callable[[int], None]) -> None:
    """`stop` gets the signal's number."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            asyncio.get_running_loop().add_signal_handler(number, stop, number)


@contextlib.contextmanager
def saying_how_far(so_far: Callable[[], str]) -> Iterator[None]:
    """If an error or a signal ends the block, the user is told what had been done."""
    try:
        yield
    except Error as error:
        error.add_note(so_far())
        raise
    except asyncio.CancelledError:
        say(f"Stopped: {so_far()}")
        raise


async def _until_stopped(work: Coroutine[Any, Any, None]) -> int:
    task, status = asyncio.create_task(work), 0

    def stop(number: int) -> None:
        nonlocal status
        status = 128 + number
        task.cancel()

    on_stop_signal(stop)
    await asyncio.wait([task])
    if not task.cancelled() and not isinstance(task.exception(), BrokenPipeError):
        task.result()
    return status
