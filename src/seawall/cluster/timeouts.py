"""How long to wait for a server, and what must not be cut short."""

import asyncio
from collections.abc import Awaitable

TIMEOUT_S = 60.0
"""With no sign of progress."""


async def uninterrupted(work: Awaitable[None]) -> None:
    """A cancellation takes effect once the work is done."""
    task = asyncio.ensure_future(work)
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.wait([task])
        raise
