"""How long to wait for a server, and how to protect work that must not be cut short."""

import asyncio
from collections.abc import Awaitable

TIMEOUT_S = 60.0
"""How long to wait for a server that shows no sign of progress."""


async def uninterrupted(work: Awaitable[None]) -> None:
    """Awaits `work`. If the caller is cancelled, the cancellation takes effect only once the work is done."""
    task = asyncio.ensure_future(work)
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.wait([task])
        raise
