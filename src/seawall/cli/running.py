"""Runs a command's coroutine. A signal or a closed pipe cancels it, so that it cleans up and ends quietly."""

import asyncio
import logging
import signal
from collections.abc import Coroutine
from typing import Any

import typer
import uvloop


def run(work: Coroutine[Any, Any, None]) -> None:
    logging.getLogger("seawall").addHandler(logging.NullHandler())  # the last resort would write from the loop
    if status := uvloop.run(_until_stopped(work)):
        raise typer.Exit(status)


async def _until_stopped(work: Coroutine[Any, Any, None]) -> int:
    task, status = asyncio.create_task(work), 0

    def stop(number: int) -> None:
        nonlocal status
        status = 128 + number
        task.cancel()

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            asyncio.get_running_loop().add_signal_handler(number, stop, number)
    await asyncio.wait([task])
    if not task.cancelled() and not isinstance(task.exception(), BrokenPipeError):
        task.result()
    return status
