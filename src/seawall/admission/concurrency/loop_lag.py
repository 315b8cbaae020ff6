"""How busy a node is, and how many requests each client may have on their way to it.

Refusing a request costs a node about as much as serving it, so it cannot shed its way out of overload. It has the
excess wait in its clients instead, which refuse for nothing what they could not send in time.
"""

import math
from collections.abc import Hashable

from seawall.admission.concurrency.queue import INTERVAL_S

WORK_IN_SOCKETS_S = 0.05
"""The seconds of work that all clients together may have sent and the node not yet read."""

FEWEST, MOST = 16, 16_384
MEMORY_S = 0.25
LATE_S = 0.02


class LoopLag:
    def __init__(self) -> None:
        self.overloaded = False
        """Every turn of the loop has been long for a whole interval."""
        self._prompt_at = self._counted_at = 0.0
        self._asking: set[Hashable] = set()
        self._asked_before = 0
        self._seconds = self._requests = 0.0

    def tick(self, now: float, lateness: float) -> None:
        if lateness < LATE_S or not self._prompt_at:
            self._prompt_at = now
        self.overloaded = now - self._prompt_at >= INTERVAL_S
        if not 0 <= now - self._counted_at < INTERVAL_S:
            self._counted_at, self._asked_before, self._asking = now, len(self._asking), set()

    def turned(self, seconds: float, requests: int) -> None:
        """A turn of the loop took this long, with all else that it did."""
        kept = math.exp(-seconds / MEMORY_S)
        self._seconds, self._requests = kept * self._seconds + seconds, kept * self._requests + requests

    def window(self, client: Hashable, cost: float) -> int:
        """`cost` is what this client's requests have lately taken to read, which shows if they are heavy ones."""
        cost = max(cost, self._seconds / (self._requests or 1))
        self._asking.add(client)
        share = WORK_IN_SOCKETS_S / max(len(self._asking), self._asked_before)
        return max(FEWEST, min(MOST, int(share / max(cost, 1e-7))))
