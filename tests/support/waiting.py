"""Tests wait on conditions, never on sleeps."""

import asyncio
import inspect
import time

TIMEOUT_S = 30


def wait_until(condition, timeout=TIMEOUT_S):
    """Returns the first true result of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s: {condition}"
        time.sleep(0.01)
    return result


async def until(condition, timeout=TIMEOUT_S):
    """Returns the first true result of `condition()`, which may be async."""
    deadline = time.monotonic() + timeout
    while True:
        result = condition()
        if inspect.isawaitable(result):
            result = await result
        if result:
            return result
        assert time.monotonic() < deadline, f"still false after {timeout} s: {condition}"
        await asyncio.sleep(0.01)


async def take(feed, count, timeout=TIMEOUT_S):
    """The next `count` events of a feed."""
    async with asyncio.timeout(timeout):
        return [await anext(feed) for _ in range(count)]
