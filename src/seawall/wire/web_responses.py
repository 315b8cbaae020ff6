"""A whole HTTP response, as a node, the gate and `Feeds` all give it."""

from typing import NamedTuple

import msgspec

Headers = list[tuple[bytes, bytes]]

JSON = b"application/json"
SCRIPT = b"text/javascript; charset=utf-8"
ANY_ORIGIN = b"access-control-allow-origin", b"*"
NO_SNIFFING = b"x-content-type-options", b"nosniff"


class Response(NamedTuple):
    status: int
    headers: Headers
    body: bytes = b""


def content(kind: bytes, body: bytes, status: int = 200, *headers: tuple[bytes, bytes]) -> Response:
    own = (b"content-type", kind), (b"content-length", b"%d" % len(body)), (b"cache-control", b"no-store")
    return Response(status, [*own, *headers], body)


def error_response(status: int, code: str, message: str, *headers: tuple[bytes, bytes]) -> Response:
    body = msgspec.json.encode({"error": code, "message": message.encode(errors="backslashreplace").decode()})
    return content(JSON, body, status, *headers)
