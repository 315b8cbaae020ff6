"""An HTTP request, its refusal, and the head of a response."""

from collections.abc import Sequence
from http import HTTPStatus

from seawall.admission.refusals import refusal
from seawall.wire.web.responses import error_response


class Request:
    __slots__ = ("address", "body", "headers", "method", "path", "query", "upgrades")

    def __init__(self, address: str, method: bytes, path: bytes, query: bytes, headers: dict[bytes, bytes]) -> None:
        self.address, self.method, self.path, self.query, self.headers = address, method, path, query, headers
        self.upgrades = headers.get(b"upgrade", b"").lower() == b"websocket"
        self.body = b""

    def header(self, name: bytes) -> bytes:
        return self.headers.get(name, b"")


class Refused(Exception):
    def __init__(self, status: int, code: str, message: str, *headers: tuple[bytes, bytes]) -> None:
        super().__init__(message)
        self.response = error_response(status, code, message, *headers)


def head(status: int, headers: Sequence[tuple[bytes, bytes]]) -> bytes:
    """No header holds a user's text, but for an origin that has been checked."""
    lines = b"".join([b"%b: %b\r\n" % header for header in headers])
    return b"HTTP/1.1 %d %b\r\n%b\r\n" % (status, HTTPStatus(status).phrase.encode(), lines)


def too_busy() -> bytes:
    status, headers, body = refusal(503, 1, None, False)
    return head(status, [*headers, (b"connection", b"close")]) + body
