"""ASGI's types, under the names that Starlette uses, and two helpers for reading a scope."""

from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Scope, Receive, Send], Awaitable[None]]


def header(scope: Scope, name: bytes) -> bytes:
    """All values of a request header, joined by commas. `name` must be in lower case."""
    return b",".join([value for key, value in scope.get("headers", ()) if key == name])


def shares_connection(scope: Scope) -> bool:
    """Whether other requests may be using the same connection at the same time, as from HTTP/2 on."""
    return not scope.get("http_version", "1.1").startswith("1")
