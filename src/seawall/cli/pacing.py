"""Spreads work evenly over time."""

import asyncio
from time import monotonic

TICK_S = 0.02


class Pacer:
    """Paces work at a steady rate. It catches up after a late timer, but does not burst after a real pause."""

    def __init__(self) -> None:
        self._due = monotonic()

    async def wait(self, seconds: float) -> None:
        """Waits until the next piece of work may start, and books `seconds` for it."""
        now = monotonic()
        start = self._due if now - self._due < 2.5 * TICK_S else now
        self._due = start + seconds
        if start > now:
            await asyncio.sleep(start - now)
