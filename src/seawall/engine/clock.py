"""A node's clock: wall time that never goes back, and a unique stamp for each change."""

# mypyc: compile

import time


class Clock:
    """Gives stamps: microseconds since 1970, counted on the monotonic clock."""

    __slots__ = ("_lead", "stamp")

    def __init__(self) -> None:
        self.stamp = 0
        """The last stamp given to a change. To get a unique stamp, add 1 to this and use the sum."""
        self._lead = 0  # microseconds from the monotonic clock to this one
        self.follow_wall_clock()

    def now(self) -> int:
        return time.monotonic_ns() // 1000 + self._lead

    def follow_wall_clock(self) -> None:
        """Jumps forward if the wall clock has, as after a suspend. If the wall clock was set back, does nothing."""
        self._lead += max(0, max(time.time_ns() // 1000, self.stamp) - self.now())

    def saw(self, stamp: int) -> None:
        """Makes sure that later changes get stamps above this one."""
        self.stamp = max(self.stamp, stamp)
