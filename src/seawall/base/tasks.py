"""Background tasks whose failures are seen.

asyncio reports a task's exception only when the task is garbage collected, which never happens while its owner keeps a
reference to it. Start every task that nobody awaits with `spawn`.
"""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any, TypeVar

from seawall.base.throttled_log import ThrottledLog

T = TypeVar("T")

RESTART_AFTER_S = 1.0

_log = logging.getLogger("seawall")


def spawn(work: Coroutine[Any, Any, T], what: str, loop: asyncio.AbstractEventLoop | None = None) -> asyncio.Task[T]:
    """Starts `work` as a task, and logs its exception as soon as it fails. `what` names it in the log.

    Keep the task that this returns, since the event loop holds only a weak reference to it.
    """
    task = (loop or asyncio.get_running_loop()).create_task(work, name=what)
    task.add_done_callback(partial(_ended, what))
    return task


def spawn_restarting(work: Callable[[], Awaitable[None]], what: str) -> asyncio.Task[None]:
    """Like `spawn`, for a loop that its owner cannot do without: after a failure it is started again."""

    async def run() -> None:
        failures = ThrottledLog(_log)
        while True:
            try:
                return await work()
            except Exception:
                failures.exception("%s failed, and starts again", what)
            await asyncio.sleep(RESTART_AFTER_S)

    return spawn(run(), what)


def call_from_thread(loop: asyncio.AbstractEventLoop, *call: Any) -> None:
    """Like `loop.call_soon_threadsafe`, but does nothing if the loop has closed."""
    with contextlib.suppress(RuntimeError):
        loop.call_soon_threadsafe(*call)


def _ended(what: str, task: asyncio.Task[Any]) -> None:
    if not task.cancelled() and (error := task.exception()):
        _log.error("%s failed", what, exc_info=error)
