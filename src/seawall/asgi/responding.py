"""Sends a whole response through ASGI, to a request or to a WebSocket's handshake."""

from collections.abc import Iterable

from seawall.asgi.types import Scope, Send
from seawall.wire.web.responses import CLOSE_FOR_GOOD, Response


async def respond(
    scope: Scope,
    send: Send,
    response: Response,
    more: Iterable[tuple[bytes, bytes]] = (),
    close_code: int = CLOSE_FOR_GOOD,
) -> None:
    """`more` are headers to add. A handshake gets only `close_code` if the server cannot send it a response."""
    if scope["type"] == "http":
        kind = "http"
    elif "websocket.http.response" in (scope.get("extensions") or ()):
        kind = "websocket.http"
    else:
        await send({"type": "websocket.close", "code": close_code})
        return
    await send({"type": f"{kind}.response.start", "status": response.status, "headers": [*response.headers, *more]})
    await send({"type": f"{kind}.response.body", "body": response.body})
