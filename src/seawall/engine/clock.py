"""A node's clock: wall time that never goes back, and a unique stamp for each change."""

import time


class Clock:
    __slots__ = ("_lead", "stamp")

    def __init__(self) -> None:
        self.stamp = 0
        """The last stamp given out. Whoever needs one adds 1 and takes that."""
        self._lead = 0
        self.follow_wall_clock()

    def now(self) -> int:
        return time.monotonic_ns() // 1000 + self._lead

    def follow_wall_clock(self) -> None:
        """Goes forward with the wall clock, as after a suspend, and never back with it."""
        self._lead += max(0, max(time.time_ns() // 1000, self.stamp) - self.now())

    def saw(self, stamp: int) -> None:
        self.stamp = max(self.stamp, stamp)
