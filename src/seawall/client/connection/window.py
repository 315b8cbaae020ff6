"""How many more requests may be sent before the node has read those ahead of them. docs/protocol.md has the exchange.

It counts what is unread and not what is unanswered, so that calls held up by one feed or shard delay no others.
"""

from collections import deque

FIRST = 64
MARKS = 4  # for each window
LASTS = 1.0


class Window:
    def __init__(self) -> None:
        self.sent = 0
        self.round_trip = 0.0
        """On the high side of what the node has lately taken to read a request."""
        self._trips: deque[float] = deque(maxlen=8 * MARKS)
        self._read = self._marked = 0
        self._size, self._granted_at = FIRST, 0.0
        self._marks: deque[float] = deque()

    def room(self, now: float) -> int:
        if self._size > FIRST and now - self._granted_at > LASTS and not self._marks:
            self._size = FIRST  # others may have become busy since
        return self._read + self._size - self.sent

    def mark_due(self, now: float) -> bool:
        """If so, `sent` is to go out as a mark."""
        if MARKS * (self.sent - self._marked) < self._size:
            return False
        self._marked = self.sent
        self._marks.append(now)
        return True

    def granted(self, read: int, size: int, now: float) -> None:
        self._read, self._size, self._granted_at = read, size, now
        self._trips.append(now - self._marks.popleft())
        # A pause of this process's own makes all the marks that were out look slow, so that many are passed over.
        self.round_trip = sorted(self._trips)[-MARKS - 1] if len(self._trips) > MARKS else 0.0

    def time_for(self, requests: int) -> float:
        return requests / self._size * self.round_trip
