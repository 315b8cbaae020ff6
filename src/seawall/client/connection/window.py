"""Flow control for requests: how many more may be sent before the node has read those ahead of them.

It counts unread requests, not unanswered ones, so calls that one feed or shard holds up delay no others.
docs/protocol.md describes the exchange.
"""

# mypyc: compile

from collections import deque
from typing import Final, final

FIRST: Final = 64
"""The window, in requests, until the node grants another."""
PROBES: Final = 4  # for each window
LASTS_S: Final = 1.0
"""A larger window lapses after this long with no new grant."""


@final
class Window:
    """One connection's window. The client sends probes, and the node answers each with a grant."""

    def __init__(self) -> None:
        self.sent = 0
        self.lasts_s = LASTS_S
        self.round_trip = 0.0
        """A high estimate of the seconds that the node has lately taken to answer a probe."""
        self._trips: deque[float] = deque(maxlen=8 * PROBES)
        self._read = self._probed = 0
        self._size, self._granted_at = FIRST, 0.0
        self._probes: deque[float] = deque()

    def room(self, now: float) -> int:
        """How many more requests may be sent now."""
        if self._size > FIRST and now - self._granted_at > self.lasts_s and not self._probes:
            self._size = FIRST  # others may have become busy since
        return self._read + self._size - self.sent

    def probe_due(self, now: float) -> bool:
        """Whether to send a probe now, with `sent` as its number. If so, it is counted as sent."""
        if PROBES * (self.sent - self._probed) < self._size:
            return False
        self._probed = self.sent
        self._probes.append(now)
        return True

    def granted(self, read: int, size: int, now: float) -> None:
        """Takes the answer to the oldest probe: how many requests the node has read, and the new window."""
        self._read, self._size, self._granted_at = read, size, now
        self._trips.append(now - self._probes.popleft())
        # A pause of this process makes every outstanding probe look slow, so the slowest `PROBES` are ignored.
        self.round_trip = sorted(self._trips)[-PROBES - 1] if len(self._trips) > PROBES else 0.0

    def time_for(self, requests: int) -> float:
        """About how many seconds the node would take to read this many requests."""
        return requests / self._size * self.round_trip
