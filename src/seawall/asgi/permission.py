"""Asks the application's `authorize` whether a request may read a feed: as it opens, and again while it lasts."""

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Callable
from typing import Literal

from seawall.asgi.types import Scope
from seawall.base.backoff import jitter
from seawall.base.names import shown
from seawall.base.throttled_log import ThrottledLog
from seawall.errors import Denied, Error, Unavailable

_failures = ThrottledLog(logging.getLogger("seawall.feeds"))

TIMEOUT_S = 10.0

Kind = Literal["topic", "map"]
Authorize = Callable[[Scope, Kind, str], bool | str | Awaitable[bool | str | None] | None]


class Permission:
    """One request's permission to read one feed."""

    def __init__(self, authorize: Authorize, scope: Scope, kind: Kind, name: str) -> None:
        self.user = ""
        """The name that `authorize` returned, or empty if it gave none."""
        self.kind, self.name = kind, name
        self._authorize, self._scope = authorize, scope

    async def obtain(self) -> None:
        """Asks for the first time. Raises `Denied`, or `Unavailable` if there is no answer in time."""
        try:
            user = await self._ask()
        except TimeoutError:
            _failures.exception("authorize gave no answer, so a feed of %s is refused", shown(self.name))
            raise Unavailable(f"it could not be checked that you may read this {self.kind}") from None
        if user is None:
            raise Denied(f"you may not read this {self.kind}")
        self.user = user

    async def keep(self, every: float, end: Callable[[Error], None]) -> None:
        """Asks again at most `every` seconds apart. Calls `end` with an error if the answer changes or asking fails."""
        try:
            while True:
                await asyncio.sleep(every * jitter.uniform(0.5, 1))  # so that feeds do not all ask at once
                if await self._ask() != self.user:
                    break
        except Exception:
            _failures.exception("authorize gave no answer, so a feed of %s is ended", shown(self.name))
            end(Unavailable(f"it could not be checked that you may still read this {self.kind}"))
        else:
            end(Denied(f"you may no longer read this {self.kind}"))

    async def _ask(self) -> str | None:
        """The user's name, empty for a plain yes, or `None` for no. Raises `TimeoutError` after `TIMEOUT_S`.

        A plain function runs on a thread.
        """
        authorize, question = self._authorize, (self._scope, self.kind, self.name)
        is_async = inspect.iscoroutinefunction(authorize)
        async with asyncio.timeout(TIMEOUT_S):
            answer = authorize(*question) if is_async else await asyncio.to_thread(authorize, *question)
            verdict = await answer if inspect.isawaitable(answer) else answer
        if verdict is True:
            return ""
        return verdict if verdict and isinstance(verdict, str) else None
