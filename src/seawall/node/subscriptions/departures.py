"""Closes the receivers of connections that have ended, a few in each turn of the loop.

Closing one raises an alert and may write to the engine, and a client can have hundreds of thousands. Closing them all
at once would stall the node.
"""

import asyncio
from collections import deque
from collections.abc import Iterable

from seawall.feeds.faults import log_fault
from seawall.feeds.receiver import Receiver

RECEIVERS_PER_TURN = 100


class Departures:
    """The receivers that have yet to be closed, each with the reason."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[Receiver, str]] = deque()
        self._next_turn: asyncio.Handle | None = None

    def add(self, receivers: Iterable[Receiver], reason: str) -> None:
        """Closes the first few at once, even if other connections' receivers are waiting, and queues the rest."""
        for count, receiver in enumerate(receivers):
            if count < RECEIVERS_PER_TURN:
                _close(receiver, reason)
            else:
                self._waiting.append((receiver, reason))
        self._schedule()

    def finish(self) -> None:
        """Closes all that are waiting, at once."""
        while self._waiting:
            _close(*self._waiting.popleft())

    def _schedule(self) -> None:
        if self._waiting and not self._next_turn:
            self._next_turn = asyncio.get_running_loop().call_soon(self._close_some)

    def _close_some(self) -> None:
        self._next_turn = None
        for _ in range(min(RECEIVERS_PER_TURN, len(self._waiting))):
            _close(*self._waiting.popleft())
        self._schedule()


def _close(receiver: Receiver, reason: str) -> None:
    try:
        receiver.close(reason)
    except Exception:
        log_fault("closing a receiver")
