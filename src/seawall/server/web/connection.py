"""One socket of the HTTP port: its input goes to a reader or a stream, and responses or a feed go out."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol, cast

from seawall.feeds.link import Link
from seawall.server.net.listener import LINGER_SECONDS
from seawall.server.net.outbox import JOIN_BELOW_BYTES, Outbox
from seawall.server.net.sockets import direct_send, fit_for_feeds, limit_writes
from seawall.server.web.messages import head
from seawall.server.web.reader import RequestReader
from seawall.wire.web.responses import Response

if TYPE_CHECKING:
    from seawall.server.web.site import Site

STUCK_SECONDS = 30


class Stream(Protocol):
    """What has the connection, once it carries a feed."""

    def received(self, data: bytes) -> None: ...

    def beat(self) -> None: ...

    def closed(self, reason: str) -> None: ...


class WebConnection(asyncio.Protocol):
    __slots__ = (
        "_blocked",
        "_held",
        "_outbox",
        "_reader",
        "_reason",
        "_send",
        "_site",
        "_timer",
        "_tls",
        "_transport",
        "address",
        "link",
        "stream",
    )

    def __init__(self, site: Site, sock: socket.socket) -> None:
        self.link: Link | None = None
        self.stream: Stream | None = None
        self._site, self._send = site, direct_send(sock)
        self._reader: RequestReader | None = None  # for as long as it takes requests
        self._blocked = False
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
        self._reader = RequestReader(self._site, self)
        self._reader.await_head()

    def connection_lost(self, error: Exception | None) -> None:
        self._reason = self._reason or "its connection closed"
        self.arm(None)
        self._stop_reading()
        self._outbox = None
        self._hold(0)
        self._site.gone(self)
        if self.stream:
            self.stream.closed(self._reason)
        if self.link:
            self.link.close()
        self.stream = self.link = None  # both refer back to this connection

    def eof_received(self) -> bool:
        """A caller that has sent all of its request still gets the response."""
        if not (reader := self._reader):
            return False
        reader.keep_alive = False
        return reader.busy and not (self._tls or self._reason)

    def data_received(self, data: bytes) -> None:
        if self.stream:
            self.stream.received(data)
        elif self._reader:
            self._reader.received(data)

    # Output

    def respond(self, response: Response) -> None:
        if self._reason:
            return
        reader = self._reader
        call, keep = reader and reader.call, reader and reader.keep_alive and not self._site.port.stopping
        headers = [*response.headers, *(call.headers if call else ())]
        headers.append((b"connection", b"keep-alive" if keep else b"close"))
        self.send([head(response.status, headers), b"" if call and call.request.method == b"HEAD" else response.body])
        self._hold(len(response.body) if self._blocked else 0)
        if not keep:
            self.finish("it was answered")
        elif self._blocked:
            self.arm(STUCK_SECONDS, self._transport.abort)
        else:
            self._next_request()

    def _hold(self, size: int) -> None:
        self._site.port.output += size - self._held
        self._held = size

    def _next_request(self) -> None:
        self._hold(0)
        assert self._reader
        self._reader.next_request()
        self.arm(self._site.idle_s, self._transport.close)

    def become_stream(self, stream: Stream, first: bytes) -> Link:
        self._stop_reading()
        fit_for_feeds(self._transport)
        self.stream, self.link = stream, Link(self._site.port.node.hub, self, ordered=False)
        self._site.stream_opened(self)
        self.send([first])
        return self.link

    def direct(self) -> Callable[[bytes], int] | None:
        return None if self._tls or self._blocked or self._reason else self._send

    def send(self, frames: Sequence[bytes | memoryview]) -> bool:
        """Returns whether the socket took it all. Large frames are not copied."""
        if self._reason or self._transport.is_closing():
            return True
        if not self._outbox and sum(map(len, frames)) < JOIN_BELOW_BYTES and not self._blocked:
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
                self.arm(STUCK_SECONDS, self._transport.abort)
        elif self._reason:
            self._shut()
        elif self.link:
            self.link.unblock()
        elif self._reader and self._reader.busy and self._timer:
            self._next_request() if self._reader.keep_alive else self.finish("it was answered")

    def _write_outbox(self) -> None:
        outbox = self._outbox
        while outbox and not self._blocked and not self._transport.is_closing():
            self._transport.write(outbox.take())

    # Ending

    def finish(self, reason: str) -> None:
        """Closes once what was sent is out."""
        if not self._reason:
            self._reason = reason
            self._stop_reading()
            self.arm(STUCK_SECONDS, self._transport.abort)
            if self.stream:
                self.stream.closed(reason)
            if not self._blocked:
                self._shut()

    def cut_off(self, reason: str) -> None:
        self._reason = self._reason or f"cut off: {reason}"
        self._transport.abort()

    def _shut(self) -> None:
        """Closing with input unread would reset the connection, and the peer could lose the response."""
        self.arm(LINGER_SECONDS, self._transport.close)
        if self._transport.can_write_eof() and not self._transport.is_closing():
            try:
                self._transport.write_eof()
            except OSError:
                self._transport.abort()

    def _stop_reading(self) -> None:
        if self._reader:
            self._reader.close()
            self._reader = None

    def arm(self, delay: float | None, *call: object) -> None:
        """Sets the connection's one timer, or with no delay clears it."""
        if self._timer:
            self._timer.cancel()
        self._timer = None if delay is None else asyncio.get_running_loop().call_later(delay, *call)  # type: ignore[arg-type]
