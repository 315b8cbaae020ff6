"""An HTTP request, its refusal, and the head of a response."""

from collections.abc import Sequence
from http import HTTPStatus

from seawall.admission.refusals import refusal
from seawall.wire.web.responses import error_response


class Request:
    """A request's line, headers and body. Header names are in lower case, and repeated headers are joined by commas."""

    __slots__ = ("address", "body", "headers", "method", "path", "query", "upgrades")

    def __init__(self, address: str, method: bytes, path: bytes, query: bytes, headers: dict[bytes, bytes]) -> None:
        self.address, self.method, self.path, self.query, self.headers = address, method, path, query, headers
        self.upgrades = headers.get(b"upgrade", b"").lower() == b"websocket"
        self.body = b""

    def header(self, name: bytes) -> bytes:
        return self.headers.get(name, b"")


class Refused(Exception):
    """Raised to answer a request with an HTTP error."""

    def __init__(self, status: int, code: str, message: str, *headers: tuple[bytes, bytes]) -> None:
        super().__init__(message)
        self.response = error_response(status, code, message, *headers)


def head(status: int, headers: Sequence[tuple[bytes, bytes]]) -> bytes:
    """Encodes a response's status line and headers.

    Nothing is escaped. The only header that holds a caller's text is an origin, which has been validated.
    """
    lines = b"".join([b"%b: %b\r\n" % header for header in headers])
    return b"HTTP/1.1 %d %b\r\n%b\r\n" % (status, HTTPStatus(status).phrase.encode(), lines)


def too_busy() -> bytes:
    """The whole 503 response for a connection that the node has no room for."""
    status, headers, body = refusal(503, 1, None, False)
    return head(status, [*headers, (b"connection", b"close")]) + body
