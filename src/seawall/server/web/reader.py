"""Parses one connection's HTTP requests within their limits, and hands each to the site."""

# mypyc: compile

from collections.abc import Callable
from typing import Any, Final, Protocol, final

import httptools

from seawall.base.limits import KIB, MAX_VALUE_BYTES, MIB
from seawall.base.quantities import format_size
from seawall.server.net.buffered import MAX_BUFFERED_BYTES, BufferedSocket
from seawall.server.net.listener import HANDSHAKE_SECONDS
from seawall.server.resp.port import Port
from seawall.server.web.messages import Request
from seawall.wire.web.responses import Headers, Response, error_response

MAX_HEAD_BYTES: Final = 16 * KIB
BODY_SECONDS: Final = 60

_NO_HEAD: Final = f"no request came in {HANDSHAKE_SECONDS:g} s"
_NO_BODY: Final = f"the request's body did not come in {BODY_SECONDS} s"


class Admitted(Protocol):
    """The part of a `Call` that the reader and the connection use."""

    request: Request
    headers: Headers
    answer: Response | None


class Router(Protocol):
    """The part of the `Site` that the reader uses. The reader hands its connection, and each call, back unchanged."""

    port: Port

    def admit(self, request: Request, connection: Any) -> Admitted: ...

    def serve(self, call: Any) -> None: ...


@final
class RequestReader:
    """Takes one request at a time. The site judges its head by `admit`, and then gets all of it by `serve`.

    Pipelining is not supported. If a second request arrives before the first is answered, the connection closes after
    that answer, and the client can send the rest again.
    """

    __slots__ = (
        "_body",
        "_connection",
        "_headers",
        "_parser",
        "_port",
        "_respond",
        "_resuming",
        "_site",
        "_size",
        "_url",
        "busy",
        "call",
        "keep_alive",
    )

    def __init__(self, site: Router, connection: BufferedSocket, respond: Callable[[Response], None]) -> None:
        self._site, self._port, self._connection, self._respond = site, site.port, connection, respond
        self.call: Admitted | None = None
        """The current request, from when its head has been read."""
        self.busy = False
        """Whether a whole request has been read, and its response has yet to go out."""
        self.keep_alive = False
        """Whether another request may follow."""
        self._url = b""
        self._headers: dict[bytes, bytes] = {}
        self._size = 0
        self._body: bytearray | None = None
        self._resuming = False  # whether a body follows a head that offered to upgrade
        self._parser: httptools.HttpRequestParser | None = httptools.HttpRequestParser(self)

    def await_head(self) -> None:
        """Starts the deadline for a request's line and headers."""
        self._connection.arm(HANDSHAKE_SECONDS, self._fail, 408, _NO_HEAD)

    def next_request(self) -> None:
        self.call, self.busy, self._size = None, False, 0

    def close(self) -> None:
        self._drop_body()
        self._parser = self.call = None

    def received(self, data: bytes) -> None:
        if self.busy:  # the client is pipelining, and must send this request again on a new connection
            self.keep_alive = False
        else:
            self._parse(data)

    def _parse(self, data: bytes) -> None:
        """Parses all of `data` before a request is served, so that the response knows whether more input follows."""
        while data and self._parser and not self.busy:
            room = len(data) if self.call else MAX_HEAD_BYTES - self._size
            some, data = data[:room], data[room:]
            self._size += len(some)
            try:
                self._parser.feed_data(some)
            except httptools.HttpParserUpgrade as upgrade:
                self._parser, self.keep_alive = None, False
                if self._resuming and self.call:
                    data = self._resume(self.call.request) + some[upgrade.args[0] :] + data
            except httptools.HttpParserCallbackError:
                raise
            except httptools.HttpParserError:
                self._fail(400, "this is Seawall's HTTP port, and that is not HTTP")
            if not self.call and self._size >= MAX_HEAD_BYTES:
                self._fail(431, f"a request's line and headers may have {MAX_HEAD_BYTES:,} bytes")
            elif self._size > 2 * MAX_VALUE_BYTES:  # the excess is in chunk framing or trailers, not in the body
                self._fail(413, "the request is too long")
        if self.busy and self.call is not None:
            self.keep_alive = self.keep_alive and not data
            self._site.serve(self.call)

    def _resume(self, request: Request) -> bytes:
        """Goes on after an upgrade offer that the node ignores, such as h2c, at which httptools stops parsing.

        It starts a new parser for the body, and returns a made-up head that tells that parser how the body is framed.
        """
        self._parser, self._resuming = httptools.HttpRequestParser(self), False
        name = b"transfer-encoding" if request.header(b"transfer-encoding") else b"content-length"
        return b"PUT / HTTP/1.1\r\n%b: %b\r\n\r\n" % (name, request.header(name))

    # The parser's callbacks

    def on_message_begin(self) -> None:
        if self.busy:
            self.keep_alive = False
        elif self.keep_alive:
            self.await_head()

    def on_url(self, url: bytes) -> None:
        if not self.busy:
            self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        if not (self.busy or self.call):
            name, value = name.lower(), value.strip()
            self._headers[name] = self._headers[name] + b", " + value if name in self._headers else value

    def on_headers_complete(self) -> None:
        if self.busy or self.call or not (parser := self._parser):
            return
        path, _, query = self._url.partition(b"?")
        request = Request(self._connection.address, parser.get_method(), path, query, self._headers)
        self._url, self._headers, self.keep_alive = b"", {}, parser.should_keep_alive()
        length = int(request.header(b"content-length") or 0)
        has_body = bool(length or request.header(b"transfer-encoding"))
        self.call = call = self._site.admit(request, self._connection)
        if length > MAX_VALUE_BYTES:
            self._fail(413, f"a value may have {format_size(MAX_VALUE_BYTES)}, and this one has {length:,} bytes")
        elif call.answer and has_body:
            self._answer_early(call.answer)
        elif has_body:
            self._body, self._resuming = bytearray(), parser.should_upgrade()
            self._connection.arm(BODY_SECONDS, self._fail, 408, _NO_BODY)
            if request.header(b"expect").lower() == b"100-continue":
                self._connection.send([b"HTTP/1.1 100 Continue\r\n\r\n"])

    def on_body(self, data: bytes) -> None:
        if self._body is None:
            return
        self._body += data
        self._port.input += len(data)
        if len(self._body) > MAX_VALUE_BYTES:
            self._fail(413, f"a value may have {format_size(MAX_VALUE_BYTES)}")
        elif self._port.input > MAX_BUFFERED_BYTES and len(self._body) > MIB:
            self._fail(503, "the node has too many large requests under way: try again")

    def on_message_complete(self) -> None:
        if self.call and self._connection.open and not (self.busy or self._resuming):
            if self._body is not None:
                self.call.request.body = bytes(self._body)
                self._drop_body()
            self.busy = True
            self._connection.arm(None)

    # Giving up on a request

    def _fail(self, status: int, cause: str) -> None:
        """Answers with an error and closes. If an earlier request is being served, it only closes after that one."""
        if self.busy:
            self.keep_alive, self._parser = False, None
        else:
            self._answer_early(error_response(status, "invalid" if status < 500 else "overloaded", cause))

    def _answer_early(self, response: Response) -> None:
        """Responds before the request is fully read, so the connection cannot be used again."""
        self.keep_alive = False
        self._respond(response)

    def _drop_body(self) -> None:
        self._port.input -= len(self._body or b"")
        self._body = None
