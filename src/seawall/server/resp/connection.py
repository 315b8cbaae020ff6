"""One socket of the RESP port: commands in, frames out, and a bound on what waits in either direction.

The transport is given one write at a time and keeps no queue of its own. Replies wait in the outbox, by reference,
while the socket is full; feeds do not write at all then.

Every frame that has to wait passes through `Connection.send`, which counts it. Once the count passes
`MAX_OUTBOX_BYTES`, the connection is backed up, and its session makes no more replies until the outbox is empty. What
cannot be put off, such as a refusal or a notice, is still queued, up to a second bound at which the connection is cut
off.
"""

from __future__ import annotations

import asyncio
import math
import socket
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Protocol, cast

from seawall.base.limits import KIB, MAX_REQUEST_BEFORE_AUTH_BYTES, MAX_REQUEST_BYTES, MIB
from seawall.errors import ProtocolError
from seawall.feeds.link import Link
from seawall.server.net.listener import HANDSHAKE_SECONDS
from seawall.server.net.outbox import JOIN_BELOW_BYTES, MAX_PIECE_BYTES, Outbox
from seawall.server.net.sockets import direct_send, fit_for_feeds, limit_writes, send_what_fits
from seawall.server.resp.port import MAX_BUFFERED_BYTES, Port
from seawall.wire import resp
from seawall.wire.resp.commands import CommandReader
from seawall.wire.resp.inline import HttpRequest
from seawall.wire.resp.parser import Command

MAX_OUTBOX_BYTES = 32 * MIB
"""Past this much in unsent replies, a connection's requests wait."""
MAX_EXCESS_BYTES, MAX_EXCESS_WHEN_FULL_BYTES = 32 * MIB, MIB
"""How much more may be queued for a connection that is backed up: usually,
and once the port has `MAX_BUFFERED_BYTES`.
"""
REPLY_CHUNK_BYTES = MIB
"""A session sends its replies, and looks whether the connection is backed up, each time it has made this much."""
MAX_FRAMES_PER_WRITE = 64
ARGUMENT_OVERHEAD_BYTES = 48
"""About how many bytes a parsed argument takes beyond its own."""

MAX_BATCH_BYTES = 256 * KIB
STUCK_SECONDS = 30
LINGER_SECONDS = 2

_NOT_HTTP = (
    b"HTTP/1.1 400 Bad Request\r\nContent-Type: text/plain\r\nConnection: close\r\n\r\n"
    b"This is Seawall's RESP port, which does not speak HTTP.\n"
)


class Session(Protocol):
    @property
    def busy(self) -> bool:
        """Whether it has taken commands that it has not yet answered."""

    def received(self, commands: list[Command]) -> None: ...

    def drained(self) -> None:
        """The outbox has emptied."""

    def closed(self, reason: str) -> None: ...


class _NoSession:
    """Stands in before the connection is made and after it is lost, so that it is then in no reference cycle."""

    busy = False

    def received(self, commands: list[Command]) -> None: ...

    def drained(self) -> None: ...

    def closed(self, reason: str) -> None: ...


class Connection(asyncio.Protocol):
    __slots__ = (
        "_auth_timer",
        "_backlog",
        "_blocked",
        "_counted",
        "_direct",
        "_ended",
        "_excess",
        "_outbox",
        "_put_back",
        "_read_due",
        "_reading",
        "_reason",
        "_retained",
        "_send",
        "_socket",
        "_start_session",
        "_timer",
        "_transport",
        "_unread",
        "_unread_size",
        "address",
        "heard",
        "holding",
        "link",
        "outbox_size",
        "port",
        "reader",
        "session",
        "tls",
    )

    def __init__(self, port: Port, sock: socket.socket, start_session: Callable[[Connection], Session]) -> None:
        self.port, self._socket, self._send = port, sock, direct_send(sock)
        self.reader = CommandReader(
            port.parser, MAX_REQUEST_BEFORE_AUTH_BYTES if port.access.needs_token else MAX_REQUEST_BYTES
        )
        self.link: Link | None = None
        self.holding = False
        """Set by the session while it wants no more commands; it then calls `answer`."""
        self.heard = True
        """Set whenever bytes come."""
        self.outbox_size = 0
        self._excess = 0  # the bytes queued since it became backed up
        self._outbox: Outbox | None = None
        self._unread: deque[bytes] | None = None
        self._unread_size = self._retained = self._counted = 0
        self._put_back: list[Command] | None = None
        self._backlog = False  # whether anything comes before new input: commands put back, bytes kept, or the end
        self._direct = False  # whether a frame can go straight to the transport
        self._blocked = self._ended = self._read_due = False
        self._reading = True
        self._reason = ""  # why it is closing
        self._timer: asyncio.TimerHandle | None = None
        self._auth_timer: asyncio.TimerHandle | None = None
        self._start_session = start_session
        self.session: Session = _NoSession()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.session = self._start_session(self)
        self._transport = cast(asyncio.Transport, transport)
        self.tls = limit_writes(self._transport)
        self._direct = not self.tls
        peer = transport.get_extra_info("peername")
        self.address = f"{peer[0]}:{peer[1]}" if peer else "memory"
        self.port.connections.add(self)
        self.port.room.arriving.discard(self)
        if self.port.stopping:
            self.cut_off("the node stopped")
        elif self.port.access.needs_token:
            self._auth_timer = asyncio.get_running_loop().call_later(
                HANDSHAKE_SECONDS, self._turn_away, f"no token was given in {HANDSHAKE_SECONDS:g} s"
            )

    def recognise(self, until: float = math.inf) -> None:
        """It has given a token, or gone; or it has given a ticket, which lasts until this time."""
        if self._auth_timer:
            self._auth_timer.cancel()
            self._auth_timer = None
        if until < math.inf:
            loop = asyncio.get_running_loop()
            self._auth_timer = loop.call_later(until - time.time(), self._turn_away, "the ticket has expired")

    def _turn_away(self, cause: str) -> None:
        self.write(resp.error(f"NOAUTH {cause}"))
        self.finish(cause)

    def connection_lost(self, error: Exception | None) -> None:
        self._reason = self._reason or "its connection closed"
        self._arm(None)
        self.recognise()
        self._drop_input()
        self.port.output -= self.outbox_size
        self._outbox, self.outbox_size = None, 0
        self.port.connections.discard(self)
        session, self.session = self.session, _NoSession()
        session.closed(self._reason)
        if self.link:
            self.link.close()
            self.link = None

    @property
    def open(self) -> bool:
        return not self._reason

    def open_link(self, ordered: bool) -> Link:
        self.link = Link(self.port.node.hub, self, ordered)
        if self._blocked:
            self.link.block()
        fit_for_feeds(self._transport)
        return self.link

    # Input

    def data_received(self, data: bytes) -> None:
        self.heard = True
        if self.holding or self._backlog:
            self._keep(data)
            return
        reader = self.reader
        commands = reader.read(data)
        if commands:
            self.session.received(commands)
        if reader.unfinished or self._counted:
            self._after_partial_read()
        if len(data) > JOIN_BELOW_BYTES and commands:
            self._read_later()  # the loop would otherwise read many more of these before it turns to anyone else

    def eof_received(self) -> bool:
        """A client that has sent all its commands still gets their replies."""
        self._ended = True
        if self._reason:
            self._transport.close()
        else:
            self._read_later()
        return not self.tls

    def put_back(self, commands: list[Command]) -> None:
        """Takes back commands that must wait for the session's answer to those before them."""
        if commands:
            self._put_back = commands + self._put_back if self._put_back else commands
            self._backlog = True

    def retain(self, size: int) -> None:
        """Counts, as the port's input, the bytes of all the commands that the session now keeps to run later."""
        if size != self._retained and not self._reason:
            self._retained = size
            self._count_input()

    @property
    def may_retain_more(self) -> bool:
        return self._retained < MIB or self.port.input < MAX_BUFFERED_BYTES

    def answer(self, frames: list[bytes]) -> None:
        """Sends the replies to what the session was holding for, and lets it have more commands."""
        if len(frames) == 1 and self._direct:
            try:
                taken = self._send(frames[0])
            except OSError:  # the transport will meet it too, and knows what to do
                taken = 0
            if taken < len(frames[0]):
                self.send([memoryview(frames[0])[taken:]])
        elif frames:
            self.send(frames)
        if not (self.outbox_size and self.backed_up):
            self.holding = False
            if self._backlog:
                self._read_later()

    def _read_later(self) -> None:
        """On a later turn: others get theirs, and answers that come at once do not nest."""
        self._backlog = True
        if not self._read_due:
            self._read_due = True
            asyncio.get_running_loop().call_soon(self._read_backlog)

    def _read_backlog(self) -> None:
        self._read_due = False
        if self.holding or self._reason:
            return
        self._backlog = False
        commands, self._put_back = self._put_back, None
        if not commands and self.reader.read_again:
            commands = self.reader.read(b"")
        elif not commands and self._unread and not self.reader.failure:
            commands = self.reader.read(self._take_unread(self._unread))
        if commands:
            self.session.received(commands)
        self._after_partial_read()
        if self._reason:
            return
        if not self._reading and self._unread_size <= self._unread_limit():
            self._reading = True
            self._arm(None)
            self._transport.resume_reading()
        if self._unread or (self._ended and (self.holding or self._backlog)):
            self._read_later()
        elif self._ended:
            self.finish("its connection closed")

    def _take_unread(self, unread: deque[bytes]) -> bytes:
        """Several reads' worth: one comes each turn while a batch takes two, so singly they would pile up."""
        pieces = [unread.popleft()]
        size = len(pieces[0])
        while unread and size + len(unread[0]) <= MAX_BATCH_BYTES:
            pieces.append(unread.popleft())
            size += len(pieces[-1])
        self._unread_size -= size
        return b"".join(pieces)

    def _keep(self, data: bytes) -> None:
        if self._reason or self.reader.failure:
            return
        if self._unread is None:
            self._unread = deque()
        self._backlog = True
        self._unread.append(data)
        self._unread_size += len(data)
        self._count_input()
        if self._reading and self._unread_size > self._unread_limit():
            self._reading = False
            self._transport.pause_reading()
            self._arm(STUCK_SECONDS, self._check_stuck, self.outbox_size)

    def _unread_limit(self) -> int:
        """Many clients send a whole pipeline before they read, so input is kept while the replies wait."""
        roomy = (
            self.outbox_size and self.port.input < MAX_BUFFERED_BYTES and self.reader.max_request == MAX_REQUEST_BYTES
        )
        return MAX_REQUEST_BYTES if roomy else 256 * KIB

    def _check_stuck(self, outbox_size: int) -> None:
        if outbox_size and self.outbox_size == outbox_size:
            self.cut_off("it sends commands and reads no replies")
        else:
            self._arm(STUCK_SECONDS, self._check_stuck, self.outbox_size)

    def _after_partial_read(self) -> None:
        if self._reason:
            return
        self._count_input()
        reader = self.reader
        if self.port.input > MAX_BUFFERED_BYTES and reader.buffered > MIB:
            reader.failure = ProtocolError("the node has too many large requests under way: try again")
        if reader.failure and not (self.holding or self._put_back):
            http = isinstance(reader.failure, HttpRequest)
            self.write(_NOT_HTTP if http else resp.error(f"ERR Protocol error: {reader.failure}"))
            self.finish(f"it broke the protocol: {reader.failure}")
        elif reader.failure or reader.read_again:
            self._read_later()

    def _count_input(self) -> None:
        size = self._unread_size + self._retained + self.reader.buffered
        self.port.input += size - self._counted
        self._counted = size

    def _drop_input(self) -> None:
        self._unread, self._unread_size, self._put_back, self._retained = None, 0, None, 0
        self._backlog, self._direct = True, False
        self.reader.discard()
        self._count_input()

    # Output

    @property
    def backed_up(self) -> bool:
        return self.outbox_size > (MAX_OUTBOX_BYTES if self.port.output < MAX_BUFFERED_BYTES else 0)

    def direct(self) -> Callable[[bytes], int] | None:
        return self._send if self._direct else None

    def write(self, frame: bytes) -> None:
        self.send([frame])

    def send(self, frames: Sequence[bytes | memoryview]) -> bool:
        """Returns whether the socket took it all. Large frames are not copied."""
        if self._direct:
            if len(frames) == 1 and len(frames[0]) <= MAX_PIECE_BYTES:
                self._transport.write(frames[0])
                return not self._blocked
            if sum(map(len, frames)) < JOIN_BELOW_BYTES:
                self._transport.write(b"".join(frames))
                return not self._blocked
            if len(frames) < MAX_FRAMES_PER_WRITE and not (frames := send_what_fits(self._socket, frames)):
                return True
        if self._reason:
            return True
        size = sum(map(len, frames))
        self._excess = self._excess + size if self.backed_up else 0
        if self._excess > (MAX_EXCESS_BYTES if self.port.output < MAX_BUFFERED_BYTES else MAX_EXCESS_WHEN_FULL_BYTES):
            self.cut_off("it sends requests and reads no replies")
            return True
        if self._outbox is None:
            self._outbox = Outbox()
        # Each frame costs some tens of bytes beyond those counted, so small ones are not kept apart.
        self._outbox += [b"".join(frames)] if size < JOIN_BELOW_BYTES else frames
        self.outbox_size += size
        self.port.output += size
        self._write_outbox()
        return not self._blocked

    def pause_writing(self) -> None:
        self._blocked, self._direct = True, False
        if self.link:
            self.link.block()

    def resume_writing(self) -> None:
        self._blocked = False
        self._write_outbox()
        if self._blocked:
            return
        if self._reason:
            self._shut()
            return
        self._direct = not self.tls
        if self.link:
            self.link.unblock()
        self.session.drained()

    def _write_outbox(self) -> None:
        outbox = self._outbox
        while outbox and not self._blocked and not self._transport.is_closing():
            data = outbox.take()
            self.outbox_size -= (size := len(data))
            self.port.output -= size
            self._transport.write(data)

    # Ending

    def finish(self, reason: str) -> None:
        """Closes once the replies are out."""
        if not self._reason:
            self._reason = reason
            self._drop_input()
            self._arm(STUCK_SECONDS, self._transport.abort)
            if not self._reading:
                self._transport.resume_reading()
            self.session.closed(reason)
            if not self._blocked:
                self._shut()

    def cut_off(self, reason: str) -> None:
        self._reason = self._reason or f"cut off: {reason}"
        self._drop_input()
        self._transport.abort()

    def _shut(self) -> None:
        """Closing with input unread would reset the connection, and the peer could lose the last reply."""
        if self._ended or self._transport.is_closing() or not self._transport.can_write_eof():
            self._transport.close()
            return
        try:
            self._transport.write_eof()
        except OSError:
            self._transport.abort()
        except RuntimeError:  # uvloop closes a transport whose opening is cancelled, and does not tell its protocol
            self.connection_lost(None)
        else:
            self._arm(LINGER_SECONDS, self._transport.close)

    def _arm(self, delay: float | None, *call: object) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None if delay is None else asyncio.get_running_loop().call_later(delay, *call)  # type: ignore[arg-type]
