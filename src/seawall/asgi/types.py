"""ASGI's shapes, spelt as Starlette spells them."""

from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Scope, Receive, Send], Awaitable[None]]


def header(scope: Scope, name: bytes) -> bytes:
    """All of its values, joined."""
    return b",".join([value for key, value in scope.get("headers", ()) if key == name])


def shares_connection(scope: Scope) -> bool:
    """Whether other requests may be using the same connection at the same time, as from HTTP/2 on."""
    return not scope.get("http_version", "1.1").startswith("1")
