"""An HTTP request, its refusal, and the head of a response."""

# mypyc: compile

from http import HTTPStatus
from typing import Final, final

from librt.strings import BytesWriter

from seawall.admission.refusals import refusal
from seawall.wire.web.responses import Headers, error_response

CLOSE: Final = [(b"connection", b"close")]
KEEP_ALIVE: Final = [(b"connection", b"keep-alive")]

_STATUS_LINES: Final = {
    status.value: b"HTTP/1.1 %d %b\r\n" % (status.value, status.phrase.encode()) for status in HTTPStatus
}


@final
class Request:
    """A request's line, headers and body. Header names are in lower case, and repeated headers are joined by commas."""

    __slots__ = ("address", "body", "headers", "method", "path", "query", "upgrades")

    def __init__(self, address: str, method: bytes, path: bytes, query: bytes, headers: dict[bytes, bytes]) -> None:
        self.address, self.method, self.path, self.query, self.headers = address, method, path, query, headers
        self.upgrades = b"upgrade" in headers and headers[b"upgrade"].lower() == b"websocket"
        self.body = b""

    def header(self, name: bytes) -> bytes:
        return self.headers.get(name, b"")


class Refused(Exception):
    """Raised to answer a request with an HTTP error."""

    def __init__(self, status: int, code: str, message: str, *headers: tuple[bytes, bytes]) -> None:
        super().__init__(message)
        self.response = error_response(status, code, message, *headers)


def head(status: int, *headers: Headers) -> bytes:
    """Encodes a response's status line and headers, which may come in several lists.

    Nothing is escaped. The only header that holds a caller's text is an origin, which has been validated.
    """
    out = BytesWriter()
    out.write(_STATUS_LINES[status])
    for some in headers:
        for name, value in some:
            out.write(name)
            out.write(b": ")
            out.write(value)
            out.write(b"\r\n")
    out.write(b"\r\n")
    return out.getvalue()


def too_busy() -> bytes:
    """The whole 503 response for a connection that the node has no room for."""
    status, headers, body = refusal(503, 1, None, False)
    return head(status, headers, CLOSE) + body
