"""Runs a node as a process of its own, until it is told to stop."""

import asyncio
import contextlib
import gc
import logging
import signal
from collections.abc import Callable
from time import monotonic

import uvloop

from seawall.admission.readiness import Readiness
from seawall.server import descriptors
from seawall.server.engines import open_engine
from seawall.server.server import Server, tls_context
from seawall.server.settings import Settings

log = logging.getLogger("seawall")

STOP_SIGNALS = signal.SIGTERM, signal.SIGINT
SAME_SIGNAL = 0.25
"""A worker can get one signal twice: with its whole process group, and from its supervisor."""


def run(
    settings: Settings,
    on_listening: Callable[[str], None],
    lifeline: int | None = None,
    readiness: Readiness | None = None,
) -> None:
    """`on_listening` gets the node's URL. The node also stops once the descriptor `lifeline` can be read."""
    descriptors.raise_limit()
    uvloop.run(_run(settings, on_listening, lifeline, readiness or Readiness()))


async def _run(
    settings: Settings, on_listening: Callable[[str], None], lifeline: int | None, readiness: Readiness
) -> None:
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
        on_listening(await server.listen(readiness))
        await stop.wait()
        if delay := readiness.drain(monotonic()):
            log.info("serving for %.1f s more, while the load balancer notices; signal again to stop now", delay)
            await asyncio.sleep(SAME_SIGNAL)
            stop.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), delay - SAME_SIGNAL)
    finally:
        if lifeline is not None:
            loop.remove_reader(lifeline)
        await server.close()
