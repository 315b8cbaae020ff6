"""Spreads work evenly over time."""

import asyncio
from time import monotonic

TICK_S = 0.02


class Pacer:
    """It makes up for a late timer, but not for a pause: there is no burst after one."""

    def __init__(self) -> None:
        self._due = monotonic()

    async def wait(self, seconds: float) -> None:
        """Waits for the turn of a piece of work that takes up this many seconds."""
        now = monotonic()
        start = self._due if now - self._due < 2.5 * TICK_S else now
        self._due = start + seconds
        if start > now:
            await asyncio.sleep(start - now)
