"""Waiting for something that sends no notice, by checking it at a fixed interval."""

import asyncio
import math
from collections.abc import Callable
from time import monotonic


class Poll:
    """The pauses of one polling loop, limited by `timeout_s` from now, or to at most `pauses` of them.

    Limit the pauses where the event loop itself must do the awaited work: a slow turn then uses up only one.
    """

    def __init__(self, every_s: float, timeout_s: float = math.inf, pauses: float = math.inf) -> None:
        self._every_s, self._deadline, self._pauses = every_s, monotonic() + timeout_s, pauses

    async def again(self) -> bool:
        """Sleeps for one interval and returns true. Once the limit is reached, returns false without sleeping."""
        if self._pauses <= 0 or monotonic() >= self._deadline:
            return False
        self._pauses -= 1
        await asyncio.sleep(self._every_s)
        return True

    async def until(self, condition: Callable[[], object]) -> None:
        """Returns when `condition` is true, or the limit is reached."""
        while not condition() and await self.again():
            pass
