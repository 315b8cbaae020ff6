"""An HTTP request on its way through the site, and the route that it takes."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from seawall.server.access import Right
from seawall.server.gateway import Gateway, Plan
from seawall.server.resp.port import Port
from seawall.server.web.connection import WebConnection
from seawall.server.web.messages import Request
from seawall.wire.web.responses import NO_SNIFFING, Headers, Response

_EVERY_RESPONSE = [NO_SNIFFING, (b"vary", b"origin")]


class Call:
    """An HTTP request, and what the site has parsed from its head: the route, the caller, the query and the names."""

    __slots__ = ("answer", "connection", "gateway", "headers", "key", "name", "port", "query", "request", "route")

    route: "Route"
    gateway: Gateway
    query: dict[str, str]
    name: bytes
    """The name of the map or topic."""
    key: bytes | None

    def __init__(self, request: Request, connection: WebConnection, port: Port) -> None:
        self.request, self.connection, self.port = request, connection, port
        self.headers: Headers = _EVERY_RESPONSE
        self.answer: Response | None = None
        """The response, if the request's head was enough to decide it."""


class Route(NamedTuple):
    """What one method does on one path. `right` is checked before the request's body is read."""

    right: Right
    handle: Callable[[Call], Plan[Response] | Awaitable[Response | None]]
    """Returns a plan, or else a coroutine. That gives None if it has turned the connection into a stream."""
    is_feed: bool = False
