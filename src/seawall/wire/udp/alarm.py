"""The one timer that each end of a stream needs, for whatever it has to do next."""

import asyncio
import math
from collections.abc import Callable
from time import monotonic
from typing import Protocol

MIN_DELAY_S = 0.001


class Timer(Protocol):
    def cancel(self) -> None: ...


class Clock(Protocol):
    """The time in seconds, and timers. A simulation supplies its own."""

    def time(self) -> float: ...

    def call_later(self, delay: float, callback: Callable[[], None], /) -> Timer: ...


class LoopClock:
    """Timers from the event loop, and the time from the system.

    The loop's own time stands still within a turn, and counts only milliseconds.
    """

    time = staticmethod(monotonic)

    def call_later(self, delay: float, callback: Callable[[], None]) -> Timer:
        return asyncio.get_running_loop().call_later(delay, callback)


class Alarm:
    """A timer that rings once, at the earliest time for which it has been set since it last rang."""

    def __init__(self, clock: Clock) -> None:
        self._clock, self._due = clock, math.inf
        self._timer: Timer | None = None

    def set(self, due: float, callback: Callable[[], None]) -> None:
        if due < self._due:
            self.clear()
            delay = max(due - self._clock.time(), MIN_DELAY_S)
            self._due, self._timer = due, self._clock.call_later(delay, lambda: self._ring(callback))

    def clear(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._due, self._timer = math.inf, None

    def _ring(self, callback: Callable[[], None]) -> None:
        self._due, self._timer = math.inf, None
        callback()
