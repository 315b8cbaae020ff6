"""Ends the feeds when the server is told to stop. It waits for its responses to end, and a feed's never would.

A browser that has stopped reading still holds the server, since ASGI has no way to drop a connection with bytes unsent.
Only the server's own limit ends that wait, such as uvicorn's `--timeout-graceful-shutdown`.
"""

import asyncio
import contextlib
import math
import signal
import threading
from collections.abc import Callable, Iterator
from functools import partial
from time import monotonic
from types import FrameType

from seawall.client.relay import Relay
from seawall.errors import Closed

STOPS_WITHIN = 30.0
"""If it is still running by then, the signal meant something else."""


class Stopping:
    def __init__(self) -> None:
        self._relays: set[Relay] = set()
        self._hooked = False
        self._signalled_at = -math.inf

    @property
    def now(self) -> bool:
        return monotonic() - self._signalled_at < STOPS_WITHIN

    @contextlib.contextmanager
    def ends(self, relay: Relay) -> Iterator[None]:
        if not self._hooked and threading.current_thread() is threading.main_thread():
            self._hooked = True
            for number in (signal.SIGTERM, signal.SIGINT):
                if callable(theirs := signal.getsignal(number)):
                    signal.signal(number, partial(self._signalled, asyncio.get_running_loop(), theirs))
        self._relays.add(relay)
        try:
            if self.now:
                self._end_all()
            yield
        finally:
            self._relays.discard(relay)

    def _signalled(
        self, loop: asyncio.AbstractEventLoop, theirs: Callable[..., object], number: int, frame: FrameType | None
    ) -> None:
        self._signalled_at = monotonic()
        if loop.is_running():
            loop.call_soon_threadsafe(self._end_all)
        theirs(number, frame)

    def _end_all(self) -> None:
        for relay in self._relays:
            relay.end(Closed("the server is stopping"))
