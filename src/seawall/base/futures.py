"""Helpers for asyncio futures: awaiting a callback, and completing a future whose waiter may have gone."""

import asyncio
from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any, TypeVar

from seawall.errors import Error

T = TypeVar("T")


def resolve(future: asyncio.Future[T], result: T) -> None:
    """Sets the result, unless the future was cancelled or is already complete."""
    if not future.done():
        future.set_result(result)


def from_callback(start: Callable[[Callable[[T], None]], object]) -> asyncio.Future[T]:
    """Calls `start` with a callback, and returns a future for the first value that the callback is given."""
    future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
    start(partial(resolve, future))
    return future


def checked(results: list[T]) -> list[T]:
    """Returns the results of a batch, or raises the first one that is an `Error`."""
    for result in results:
        if isinstance(result, Error):
            # A raised error refers to this frame. Raising the result itself would make a cycle that holds the batch.
            raise copy(result)
    return results


def done() -> asyncio.Future[None]:
    """A future that is already complete."""
    future = asyncio.get_running_loop().create_future()
    future.set_result(None)
    return future


def optional(future: asyncio.Future[Any]) -> asyncio.Future[Any]:
    """Marks a future that nobody need await, so that asyncio does not log its failure as never retrieved."""
    future.add_done_callback(lambda ended: ended.cancelled() or ended.exception())
    return future
