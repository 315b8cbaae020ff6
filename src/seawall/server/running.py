"""Runs a node as a process of its own, until it is told to stop."""

import asyncio
import contextlib
import gc
import logging
import resource
import signal
from collections.abc import Callable

import uvloop

from seawall.server.engines import open_engine
from seawall.server.server import Server, tls_context
from seawall.server.settings import Settings

STOP_SIGNALS = signal.SIGTERM, signal.SIGINT


def start_logging(settings: Settings) -> None:
    logging.basicConfig(level=settings.log_level.upper(), format="%(asctime)s %(levelname)s %(message)s")


def run(settings: Settings, on_listening: Callable[[str], None], lifeline: int | None = None) -> None:
    """`on_listening` gets the node's URL. The node also stops once the descriptor `lifeline` can be read."""
    with contextlib.suppress(ValueError):  # macOS reports a hard limit that it will not grant
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    uvloop.run(_run(settings, on_listening, lifeline))


async def _run(settings: Settings, on_listening: Callable[[str], None], lifeline: int | None) -> None:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    for number in STOP_SIGNALS:
        loop.add_signal_handler(number, stop.set)
    if lifeline is not None:
        loop.add_reader(lifeline, stop.set)
    tls = tls_context(settings)
    gc.disable()
    server = Server(settings, await open_engine(settings), tls)
    # A batch is thousands of short-lived lists. At the usual threshold they would reach the oldest generation, and each
    # collection of that walks every key.
    gc.freeze()
    gc.set_threshold(50_000, 10, 50)
    gc.enable()
    try:
        on_listening(await server.listen())
        await stop.wait()
    finally:
        if lifeline is not None:
            loop.remove_reader(lifeline)
        await server.close()
