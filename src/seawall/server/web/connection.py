"""One socket of the HTTP port: requests in, one at a time, and responses or a feed out."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol, cast

import httptools

from seawall.feeds.link import Link
from seawall.server.listener import HANDSHAKE_SECONDS, LINGER_SECONDS
from seawall.server.outbox import JOIN_BELOW, Outbox
from seawall.server.resp.port import MAX_BUFFERED
from seawall.server.sockets import fit_for_feeds, limit_writes
from seawall.server.web.messages import Refused, Request, head
from seawall.wire.limits import KIB, MAX_VALUE, MIB
from seawall.wire.quantities import format_size
from seawall.wire.web_responses import Response

if TYPE_CHECKING:
    from seawall.server.web.site import Call, Site

MAX_HEAD = 16 * KIB
BODY_SECONDS, IDLE_SECONDS, STUCK_SECONDS = 60, 30, 30


class Stream(Protocol):
    """What has the connection, once it carries a feed."""

    def received(self, data: bytes) -> None: ...

    def beat(self) -> None: ...

    def closed(self, reason: str) -> None: ...


class WebConnection(asyncio.Protocol):
    __slots__ = (
        "_blocked",
        "_body",
        "_busy",
        "_call",
        "_headers",
        "_held",
        "_keep_alive",
        "_outbox",
        "_parser",
        "_reason",
        "_resuming",
        "_site",
        "_size",
        "_timer",
        "_tls",
        "_transport",
        "_url",
        "address",
        "link",
        "stream",
    )

    def __init__(self, site: Site) -> None:
        self.link: Link | None = None
        self.stream: Stream | None = None
        self._site = site
        self._parser: httptools.HttpRequestParser | None = httptools.HttpRequestParser(self)
        self._url, self._headers, self._size = b"", dict[bytes, bytes](), 0
        self._call: Call | None = None  # whose head has been read
        self._body: bytearray | None = None
        self._busy = self._blocked = self._keep_alive = False
        self._resuming = False  # whether a body follows a head that offered to upgrade
        self._held = 0  # the size of a response that has yet to go out
        self._outbox: Outbox | None = None
        self._reason = ""  # why it is closing
        self._timer: asyncio.TimerHandle | None = None

    @property
    def open(self) -> bool:
        return not self._reason

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._tls = limit_writes(self._transport)
        self.address = "{}:{}".format(*(transport.get_extra_info("peername") or ("", 0)))
        self._site.connections.add(self)
        self._await_head()

    def connection_lost(self, error: Exception | None) -> None:
        self._reason = self._reason or "its connection closed"
        self._arm(None)
        self._drop_input()
        self._outbox = None
        self._hold(0)
        self._site.gone(self)
        if self.stream:
            self.stream.closed(self._reason)
        if self.link:
            self.link.close()

    def eof_received(self) -> bool:
        """A caller that has sent all of its request still gets the response."""
        self._keep_alive = False
        return self._busy and not (self._tls or self.stream or self._reason)

    # Input

    def data_received(self, data: bytes) -> None:
        if self.stream:
            self.stream.received(data)
        elif self._busy:  # it is pipelining, and may ask again on a new connection
            self._keep_alive = False
        while data and self._parser and not self._busy:
            room = len(data) if self._call else MAX_HEAD - self._size
            some, data = data[:room], data[room:]
            self._size += len(some)
            try:
                self._parser.feed_data(some)
            except httptools.HttpParserUpgrade as upgrade:
                self._parser, self._keep_alive = None, False
                if self._resuming and self._call:
                    data = self._resume(self._call.request) + some[upgrade.args[0] :] + data
            except httptools.HttpParserCallbackError:
                raise
            except httptools.HttpParserError:
                self._fail(400, "this is Seawall's HTTP port, and that is not HTTP")
            if not self._call and self._size >= MAX_HEAD:
                self._fail(431, f"a request's line and headers may have {MAX_HEAD:,} bytes")
            elif self._size > 2 * MAX_VALUE:  # in the framing of chunks, or in trailers
                self._fail(413, "the request is too long")
            if data and self._busy:
                self._keep_alive = False

    def _resume(self, request: Request) -> bytes:
        """The parser stops at an offer such as h2c. A new one reads the body, after the head that this gives."""
        self._parser, self._resuming = httptools.HttpRequestParser(self), False
        name = b"transfer-encoding" if request.header(b"transfer-encoding") else b"content-length"
        return b"PUT / HTTP/1.1\r\n%b: %b\r\n\r\n" % (name, request.header(name))

    def on_message_begin(self) -> None:
        if self._busy:
            self._keep_alive = False
        elif self._keep_alive:
            self._await_head()

    def on_url(self, url: bytes) -> None:
        if not self._busy:
            self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        if not (self._busy or self._call):
            name, value = name.lower(), value.strip()
            self._headers[name] = self._headers[name] + b", " + value if name in self._headers else value

    def on_headers_complete(self) -> None:
        if self._busy or self._call or not (parser := self._parser):
            return
        path, _, query = self._url.partition(b"?")
        request = Request(self.address, parser.get_method(), path, query, self._headers)
        self._url, self._headers, self._keep_alive = b"", {}, parser.should_keep_alive()
        length = int(request.header(b"content-length") or 0)
        has_body = bool(length or request.header(b"transfer-encoding"))
        self._call = call = self._site.admit(request, self)
        if length > MAX_VALUE:
            self._fail(413, f"a value may have {format_size(MAX_VALUE)}, and this one has {length:,} bytes")
        elif call.answer and has_body:
            self._answer_early(call.answer)
        elif has_body:
            self._body, self._resuming = bytearray(), parser.should_upgrade()
            self._arm(BODY_SECONDS, self._fail, 408, f"the request's body did not come in {BODY_SECONDS} s")
            if request.header(b"expect").lower() == b"100-continue":
                self.send([b"HTTP/1.1 100 Continue\r\n\r\n"])

    def on_body(self, data: bytes) -> None:
        if self._body is None:
            return
        self._body += data
        self._site.port.input += len(data)
        if len(self._body) > MAX_VALUE:
            self._fail(413, f"a value may have {format_size(MAX_VALUE)}")
        elif self._site.port.input > MAX_BUFFERED and len(self._body) > MIB:
            self._fail(503, "the node has too many large requests under way: try again")

    def on_message_complete(self) -> None:
        if self._call and not (self._busy or self._reason or self._resuming):
            self._call.request.body = bytes(self._body or b"")
            self._drop_body()
            self._busy = True
            self._arm(None)
            self._site.serve(self._call)

    def _await_head(self) -> None:
        self._arm(HANDSHAKE_SECONDS, self._fail, 408, f"no request came in {HANDSHAKE_SECONDS:g} s")

    def _fail(self, status: int, cause: str) -> None:
        if self._busy:
            self._keep_alive, self._parser = False, None
        else:
            self._answer_early(Refused(status, "invalid" if status < 500 else "overloaded", cause).response)

    def _answer_early(self, response: Response) -> None:
        self._keep_alive = False
        self.respond(response)

    def _drop_body(self) -> None:
        self._site.port.input -= len(self._body or b"")
        self._body = None

    def _drop_input(self) -> None:
        self._drop_body()
        self._parser = self._call = None

    # Output

    def respond(self, response: Response) -> None:
        if self._reason:
            return
        call, keep = self._call, self._keep_alive and not self._site.port.stopping
        headers = [*response.headers, *(call.headers if call else ())]
        headers.append((b"connection", b"keep-alive" if keep else b"close"))
        self.send([head(response.status, headers), b"" if call and call.request.method == b"HEAD" else response.body])
        self._hold(len(response.body) if self._blocked else 0)
        if not keep:
            self.finish("it was answered")
        elif self._blocked:
            self._arm(STUCK_SECONDS, self._transport.abort)
        else:
            self._next_request()

    def _hold(self, size: int) -> None:
        self._site.port.output += size - self._held
        self._held = size

    def _next_request(self) -> None:
        self._hold(0)
        self._call, self._busy, self._size = None, False, 0
        self._arm(IDLE_SECONDS, self._transport.close)

    def become_stream(self, stream: Stream, first: bytes) -> Link:
        self._drop_input()
        fit_for_feeds(self._transport)
        self.stream, self.link = stream, Link(self._site.port.node.hub, self, ordered=False)
        self._site.stream_opened(self)
        self.send([first])
        return self.link

    def direct(self) -> Callable[[bytes], None] | None:
        return None if self._tls or self._blocked or self._reason else self._transport.write

    def send(self, frames: list[bytes]) -> bool:
        """Returns whether the socket took it all. Large frames are not copied."""
        if self._reason or self._transport.is_closing():
            return True
        if not self._outbox and sum(map(len, frames)) < JOIN_BELOW and not self._blocked:
            self._transport.write(b"".join(frames))
        else:
            self._outbox = self._outbox or Outbox()
            self._outbox += filter(None, frames)
            self._write_outbox()
        return not self._blocked

    @property
    def blocked(self) -> bool:
        return self._blocked

    def pause_writing(self) -> None:
        self._blocked = True
        if self.link:
            self.link.block()

    def resume_writing(self) -> None:
        self._blocked = False
        self._write_outbox()
        if self._blocked:
            if not self.stream:
                self._arm(STUCK_SECONDS, self._transport.abort)
        elif self._reason:
            self._shut()
        elif self.link:
            self.link.unblock()
        elif self._busy and self._timer:
            self._next_request() if self._keep_alive else self.finish("it was answered")

    def _write_outbox(self) -> None:
        outbox = self._outbox
        while outbox and not self._blocked and not self._transport.is_closing():
            self._transport.write(outbox.take())

    # Ending

    def finish(self, reason: str) -> None:
        """Closes once what was sent is out."""
        if not self._reason:
            self._reason = reason
            self._drop_input()
            self._arm(STUCK_SECONDS, self._transport.abort)
            if self.stream:
                self.stream.closed(reason)
            if not self._blocked:
                self._shut()

    def cut_off(self, reason: str) -> None:
        self._reason = self._reason or f"cut off: {reason}"
        self._transport.abort()

    def _shut(self) -> None:
        """Closing with input unread would reset the connection, and the peer could lose the response."""
        self._arm(LINGER_SECONDS, self._transport.close)
        if self._transport.can_write_eof() and not self._transport.is_closing():
            try:
                self._transport.write_eof()
            except OSError:
                self._transport.abort()

    def _arm(self, delay: float | None, *call: object) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None if delay is None else asyncio.get_running_loop().call_later(delay, *call)  # type: ignore[arg-type]
