"""Lets a coroutine await an engine's operations, whose results come by callback."""

from collections.abc import Callable, Sequence
from typing import Any

from seawall.base.futures import checked, from_callback
from seawall.engine.contract import TIMEOUT_S, Done, Op, R


async def call(
    submit: Callable[[Sequence[Op], Done, float], object], *ops: Op[R], timeout: float = TIMEOUT_S
) -> list[R]:
    """Submits the operations as one batch, and returns their results. Raises the first error among them."""
    return checked(await from_callback(lambda done: submit(ops, done, timeout)))


def ignore(results: list[Any]) -> None:
    """The callback for a write that nobody waits for."""
