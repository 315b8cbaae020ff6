"""One request's way through the gate. It holds a permit only while the application, and not its caller, is at work."""

import asyncio
import contextlib
from collections import deque

from seawall.admission.gate import Permit, Route, Waiter
from seawall.admission.refusals import Headers
from seawall.admission.turnstile import Turnstile
from seawall.asgi.types import Message, Receive, Scope, Send, header

LISTEN_AFTER = 0.02
MAX_READ_AHEAD = 64 * 1024
SLOW_UPLOAD = 0.05

_STARTS = "http.response.start", "websocket.accept", "websocket.http.response.start"


class Exchange:
    __slots__ = ("_ahead", "_answered", "_more_body", "_receive", "_send", "_turnstile", "headers", "left", "permit")

    def __init__(self, turnstile: Turnstile, receive: Receive, send: Send, headers: Headers) -> None:
        self.permit: Permit | None = None
        self.left = False
        """The caller went away while the request waited."""
        self.headers = headers
        """To add to the response."""
        self._turnstile, self._receive, self._send = turnstile, receive, send
        self._ahead: deque[Message] | None = None
        self._more_body, self._answered = True, False

    async def wait(self, scope: Scope, route: Route, background: bool, waited: float) -> None:
        """Until it has a permit, is refused, or its caller has no more use for an answer."""
        turnstile = self._turnstile
        waiter, long = turnstile.join(route, background)
        pending: list[asyncio.TimerHandle | asyncio.Task[None]] = []

        def listen() -> None:
            pending.append(asyncio.create_task(self._listen(waiter)))

        if long:
            if (patience := patience_of(scope)) is not None:
                pending.append(turnstile.loop.call_later(patience - waited, turnstile.withdraw, waiter))
            if not header(scope, b"expect"):  # to listen would tell it to send its body
                pending.append(turnstile.loop.call_later(LISTEN_AFTER, listen))
        try:
            self.permit = await turnstile.wait(waiter)
        finally:
            for each in pending:
                each.cancel()

    def release(self, telling: bool = True) -> None:
        if permit := self.permit:
            self.permit = None
            self._turnstile.leave(permit, telling)

    async def receive(self) -> Message:
        if self._ahead:
            message = self._ahead.popleft()
        elif self._more_body and (permit := self.permit):
            timer = self._turnstile.loop.call_later(SLOW_UPLOAD, self.release, False)
            try:
                message = await self._receive()
            finally:
                timer.cancel()
                if not (self.permit or self._answered):
                    self.permit = self._turnstile.resume(permit.route)
        else:
            message = await self._receive()
        self._more_body = message.get("more_body", False)
        return message

    async def send(self, message: Message) -> None:
        if not self._answered:
            self.finish()
        if self.headers and message["type"] in _STARTS:
            message = {**message, "headers": [*message.get("headers", ()), *self.headers]}
        await self._send(message)

    def finish(self, telling: bool = True) -> None:
        self._answered = True
        self.release(telling)

    async def _listen(self, waiter: Waiter) -> None:
        self._ahead, size = deque(), 0
        while size < MAX_READ_AHEAD:
            message = await self._receive()
            self._ahead.append(message)
            size += len(message.get("body", b"")) + 200
            if message["type"].endswith(".disconnect"):
                self.left = True
                self._turnstile.withdraw(waiter)
                return


def patience_of(scope: Scope) -> float | None:
    """The seconds that the caller says it will wait."""
    for name, unit in ((b"request-timeout", 1), (b"x-envoy-expected-rq-timeout-ms", 0.001)):
        if text := header(scope, name):
            with contextlib.suppress(ValueError):
                if 0 < (seconds := float(text) * unit) < 86400:
                    return seconds
    return None
