"""What a node's streams may take: each by itself, and all together."""

from collections import Counter

BURST_SECONDS = 0.004
"""A few of the loop's timer ticks, so that pacing by timer can reach the rate."""


class Pace:
    """Bytes a second. Sending is allowed while there is any room, and may overdraw it by one datagram."""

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
    def __init__(self, rate: int, repair_rate: int, repair_age: float, memory: int, counts: Counter[str]) -> None:
        self.rate = rate
        """Of each stream."""
        self.repairs = Pace(repair_rate, 5 * BURST_SECONDS)
        self.repair_age = repair_age
        self.memory = memory
        """For the pieces kept for repairs, and again for those that wait their turn."""
        self.kept = self.queued = self.streams = 0
        self.counts = counts
        """Of datagrams, by what became of them."""
