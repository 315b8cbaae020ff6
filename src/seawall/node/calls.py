"""Lets a coroutine await an engine's operations, whose results come by callback."""

from asyncio import Future, get_running_loop
from collections.abc import Callable
from functools import partial
from typing import Any

from seawall.base.futures import checked, resolve
from seawall.engine.contract import TIMEOUT_S, Done, Op, R


async def call(submit: Callable[[list[Op], Done, float], object], *ops: Op[R], timeout: float = TIMEOUT_S) -> list[R]:
    """Submits the operations as one batch, and returns their results. Raises the first error among them."""
    answer: Future[list[Any]] = get_running_loop().create_future()
    submit(list(ops), partial(resolve, answer), timeout)
    return checked(await answer)


def ignore(results: list[Any]) -> None:
    """The callback for a write that nobody waits for."""
