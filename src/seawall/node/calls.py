"""Awaits what an engine does by callback."""

import asyncio
from collections.abc import Callable, Sequence
from copy import copy
from typing import Any

from seawall.engine.contract import TIMEOUT_S, Done, Op
from seawall.errors import Error


async def call(
    submit: Callable[[Sequence[Op], Done, float], object], *ops: Op, timeout: float = TIMEOUT_S
) -> list[Any]:
    """The operations' results. Raises the first error among them."""
    answer: asyncio.Future[list[Any]] = asyncio.get_running_loop().create_future()
    submit(ops, lambda results: None if answer.done() else answer.set_result(results), timeout)
    for result in await answer:
        if isinstance(result, Error):
            # A raised error refers to this frame. Raising the result itself would make a cycle that holds `ops`.
            raise copy(result)
    return answer.result()


def ignore(results: list[Any]) -> None:
    """The callback for a write that nobody waits for."""
