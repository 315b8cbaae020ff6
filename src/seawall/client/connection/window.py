"""How many more requests may be sent before the node has read those ahead of them. docs/protocol.md has the exchange.

It counts what is unread and not what is unanswered, so that calls held up by one feed or shard delay no others.
"""

from collections import deque

FIRST = 64
PROBES = 4  # for each window
LASTS_S = 1.0


class Window:
    def __init__(self) -> None:
        self.sent = 0
        self.round_trip = 0.0
        """On the high side of what the node has lately taken to read a request."""
        self._trips: deque[float] = deque(maxlen=8 * PROBES)
        self._read = self._probed = 0
        self._size, self._granted_at = FIRST, 0.0
        self._probes: deque[float] = deque()

    def room(self, now: float) -> int:
        if self._size > FIRST and now - self._granted_at > LASTS_S and not self._probes:
            self._size = FIRST  # others may have become busy since
        return self._read + self._size - self.sent

    def probe_due(self, now: float) -> bool:
        """If so, `sent` is to go out as a probe."""
        if PROBES * (self.sent - self._probed) < self._size:
            return False
        self._probed = self.sent
        self._probes.append(now)
        return True

    def granted(self, read: int, size: int, now: float) -> None:
        self._read, self._size, self._granted_at = read, size, now
        self._trips.append(now - self._probes.popleft())
        # A pause of this process's own makes all the probes that were out look slow, so that many are passed over.
        self.round_trip = sorted(self._trips)[-PROBES - 1] if len(self._trips) > PROBES else 0.0

    def time_for(self, requests: int) -> float:
        return requests / self._size * self.round_trip
