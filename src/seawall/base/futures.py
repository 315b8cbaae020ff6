"""Futures that a caller may await, or not."""

import asyncio
from typing import Any


def done() -> asyncio.Future[None]:
    future = asyncio.get_running_loop().create_future()
    future.set_result(None)
    return future


def optional(future: asyncio.Future[Any]) -> asyncio.Future[Any]:
    """For a future that the caller need not await: its failure is not logged as never retrieved."""
    future.add_done_callback(lambda ended: ended.cancelled() or ended.exception())
    return future
