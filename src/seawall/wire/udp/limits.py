"""Limits on the bandwidth and memory of a node's UDP streams."""

from collections import Counter

BURST_SECONDS = 0.004
"""A few of the loop's timer ticks, so that pacing by timer can reach the rate."""


class Pace:
    """A token bucket in bytes a second.

    A sender may go on while there is any room, and so overdraw it by one datagram.
    """

    __slots__ = ("_at", "_room", "burst", "rate")

    def __init__(self, rate: float, burst_seconds: float = BURST_SECONDS) -> None:
        self.rate, self.burst = rate, rate * burst_seconds
        self._room, self._at = self.burst, 0.0

    def room(self, now: float) -> float:
        self._room, self._at = min(self.burst, self._room + max(0.0, now - self._at) * self.rate), now
        return self._room

    def spend(self, size: int) -> None:
        self._room -= size

    @property
    def due(self) -> float:
        """When there will be room."""
        return self._at + max(0.0, 1 - self._room) / self.rate


class Limits:
    """The limits that all of a node's streams share, and their current use of memory."""

    def __init__(self, rate: int, repair_rate: int, repair_age: float, memory: int, counts: Counter[str]) -> None:
        self.rate = rate
        """The most bytes a second that each stream may send."""
        self.repairs = Pace(repair_rate, 5 * BURST_SECONDS)
        self.repair_age = repair_age
        self.memory = memory
        """The most bytes of pieces kept for repairs (`kept`), and separately of pieces waiting to be sent (`queued`).
        """
        self.kept = self.queued = self.streams = 0
        self.counts = counts
        """How many datagrams of each kind were sent, refused or rejected."""
