"""Measures how busy a node's event loop is, and sizes the window of requests that each client may send.

Refusing a request costs a node about as much as serving it, so a node cannot end an overload by refusing. The excess
waits in the clients instead, which refuse what they could not send in time at no cost to the node.
"""

import math
from collections.abc import Hashable

from seawall.admission.concurrency.queue import INTERVAL_S

WORK_IN_SOCKETS_S = 0.05
"""The seconds of work that all clients together may have sent and the node not yet read."""

FEWEST, MOST = 16, 16_384
"""The bounds on a client's window, in requests."""
MEMORY_S = 0.25
"""The time constant of the moving average of a request's cost."""
LATE_S = 0.02
"""A timer that fires this late shows that the loop is lagging."""


class LoopLag:
    """Shares `WORK_IN_SOCKETS_S` equally among the clients that were active in the last interval or two."""

    def __init__(self) -> None:
        self.overloaded = False
        """Whether the loop has lagged at every tick for a whole `INTERVAL_S`."""
        self._prompt_at = self._counted_at = 0.0
        self._asking: set[Hashable] = set()
        self._asked_before = 0
        self._seconds = self._requests = 0.0

    def tick(self, now: float, lateness: float) -> None:
        """Call this from a periodic timer, with how many seconds late it fired."""
        if lateness < LATE_S or not self._prompt_at:
            self._prompt_at = now
        self.overloaded = now - self._prompt_at >= INTERVAL_S
        if not 0 <= now - self._counted_at < INTERVAL_S:
            self._counted_at, self._asked_before, self._asking = now, len(self._asking), set()

    def turned(self, seconds: float, requests: int) -> None:
        """Records a turn of the loop that served `requests`. `seconds` includes all else that the turn did."""
        kept = math.exp(-seconds / MEMORY_S)
        self._seconds, self._requests = kept * self._seconds + seconds, kept * self._requests + requests

    def window(self, client: Hashable, cost: float) -> int:
        """How many unread requests the client may have. `cost` is the seconds that one of them takes to read."""
        cost = max(cost, self._seconds / (self._requests or 1))
        self._asking.add(client)
        share = WORK_IN_SOCKETS_S / max(len(self._asking), self._asked_before)
        return max(FEWEST, min(MOST, int(share / max(cost, 1e-7))))
