"""One socket of the HTTP port. It answers one request, and ends."""

import asyncio
import random
from collections.abc import Callable
from http import HTTPStatus
from typing import cast

import httptools
import msgspec

from seawall.admission.readiness import Report
from seawall.admission.refusals import Headers, refusal
from seawall.server.listener import HANDSHAKE_SECONDS, LINGER_SECONDS

MAX_HEAD = 16 * 1024

_jitter = random.SystemRandom()


def response(status: int, headers: Headers, body: bytes) -> bytes:
    lines = b"".join(b"%b: %b\r\n" % header for header in headers)
    return b"HTTP/1.1 %d %b\r\n%bconnection: close\r\n\r\n%b" % (
        status,
        HTTPStatus(status).phrase.encode(),
        lines,
        body,
    )


def too_busy() -> bytes:
    return response(*refusal(503, 1, None, False, _jitter))


class WebConnection(asyncio.Protocol):
    def __init__(self, everyone: set[asyncio.Transport], report: Callable[[], Report]) -> None:
        self._everyone, self._report = everyone, report
        self._parser = httptools.HttpRequestParser(self)
        self._url, self._size, self._answered, self._head_only = b"", 0, False, False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._everyone.add(self._transport)
        late = f"no request came in {HANDSHAKE_SECONDS:g} s"
        self._timer = asyncio.get_running_loop().call_later(HANDSHAKE_SECONDS, self._fail, 408, late)

    def connection_lost(self, error: Exception | None) -> None:
        self._everyone.discard(self._transport)
        self._timer.cancel()

    def data_received(self, data: bytes) -> None:
        if self._answered:
            return
        try:
            self._parser.feed_data(data[: MAX_HEAD - self._size])
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._fail(400, "this is Seawall's HTTP port, and that is not HTTP")
        self._size += len(data)
        if self._size >= MAX_HEAD:
            self._fail(431, f"a request's line and headers may have {MAX_HEAD:,} bytes")

    # As the parser's listener

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_headers_complete(self) -> None:
        method = self._parser.get_method()
        self._head_only = method == b"HEAD"
        if httptools.parse_url(self._url).path != b"/ready":
            self._fail(404, "the only route is /ready")
        elif method not in (b"GET", b"HEAD", b"OPTIONS"):
            self._answer(405, {"error": "use GET"}, (b"allow", b"GET, HEAD, OPTIONS"))
        elif not self._answered:
            report = self._report()
            self._answer(200 if report.ready else 503, report._asdict())

    def _fail(self, status: int, cause: str) -> None:
        self._answer(status, {"error": cause})

    def _answer(self, status: int, content: object, *more: tuple[bytes, bytes]) -> None:
        transport = self._transport
        if self._answered or transport.is_closing():
            return
        self._answered, body = True, msgspec.json.encode(content)
        headers = [(b"content-type", b"application/json"), (b"cache-control", b"no-store"), *more]
        headers.append((b"content-length", b"%d" % len(body)))
        transport.write(response(status, headers, b"" if self._head_only else body))
        self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(LINGER_SECONDS, transport.close)
