"""The output side and the closing of one TCP connection, for both RESP and HTTP.

The transport is given one write at a time and keeps no queue of its own. While the socket is full, frames wait in the
outbox, by reference, and feeds stop writing.

Every frame that has to wait passes through `BufferedSocket.send`, which counts it. Once the count passes
`MAX_OUTBOX_BYTES`, the connection is "backed up", and its session makes no more replies until the outbox is empty.
Frames that cannot be put off, such as refusals and notices, are still queued, up to a second bound at which the
connection is cut off.
"""

# mypyc: compile

import asyncio
import contextlib
import socket
from collections import deque
from collections.abc import Callable, Sequence
from typing import Final, cast

from mypy_extensions import mypyc_attr

from seawall.base.limits import KIB, MIB
from seawall.feeds.faults import CutOff
from seawall.feeds.hub import Hub
from seawall.feeds.link import Link
from seawall.server.net.states import STATES, Event, State

MAX_BUFFERED_BYTES = 1024 * MIB
"""The bound on `BufferTotals.input`, and separately on `BufferTotals.output`."""
MAX_OUTBOX_BYTES = 32 * MIB
"""A connection whose outbox holds more than this is backed up."""
MAX_EXCESS_BYTES = 32 * MIB
"""How much more may be queued for a connection that is backed up, before it is cut off."""
MAX_EXCESS_WHEN_FULL_BYTES: Final = MIB
"""Replaces `MAX_EXCESS_BYTES` while all connections together have `MAX_BUFFERED_BYTES` unsent."""
JOIN_BELOW_BYTES: Final = 64 * KIB
"""Copying less than this into one write costs less than a write for each frame."""
MAX_PIECE_BYTES: Final = 4 * JOIN_BELOW_BYTES
"""A larger frame is written in parts. TLS would encrypt, and so copy, all of it at once."""
MAX_FRAMES_PER_WRITE: Final = 64
STUCK_SECONDS = 30.0
"""How long a peer may leave its replies unread, when they hold up its input or its closing, before it is dropped."""

UNSENT_IN_KERNEL_BYTES = 128 * KIB


class BufferTotals:
    """The bytes that a group of connections holds: `input` is read but not yet served, and `output` is unsent."""

    def __init__(self) -> None:
        self.input = self.output = 0


@mypyc_attr(allow_interpreted_subclasses=True)
class BufferedSocket:
    """A connection that sends frames in order, bounds what is unsent, and closes after its last byte.

    It is an asyncio protocol, and the `Outlet` of a feed's link. A subclass fills in the hooks at the end.
    `open`, `blocked` and `_direct` are copies of the current row of `STATES`, and only `_move` changes them.
    """

    __slots__ = (
        "_direct",
        "_excess",
        "_linger_s",
        "_outbox",
        "_reason",
        "_send",
        "_socket",
        "_state",
        "_timer",
        "_totals",
        "_transport",
        "address",
        "blocked",
        "link",
        "open",
        "outbox_size",
        "tls",
    )

    def __init__(self, sock: socket.socket, totals: BufferTotals, linger_s: float) -> None:
        """`linger_s` is how long the peer has to close its side, once the last byte is written."""
        sock.setblocking(False)
        # A raw send skips the transport. It is safe after the transport has closed, since that also closes `sock`.
        self._socket, self._send, self._totals, self._linger_s = sock, sock.send, totals, linger_s
        self._state: State = "connecting"
        self.open = self.blocked = self._direct = self.tls = False
        self.link: Link | None = None
        self.outbox_size = 0
        self._excess = 0  # the bytes queued since it became backed up
        self._outbox: deque[bytes | memoryview] | None = None
        self._reason = ""  # why it is closing
        self._timer: asyncio.TimerHandle | None = None

    def _move(self, event: Event) -> bool:
        """Follows the table. Returns false, having changed nothing, if the state does not list the event."""
        if (state := STATES[self._state].moves.get(event)) is None:
            return False
        self._state = state
        self.open, self.blocked, direct, _ = STATES[state]
        self._direct = direct and not self.tls  # under TLS, every byte must pass through the transport
        return True

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.tls = transport.get_extra_info("sslcontext") is not None
        # A TLS transport with a limit of zero would never call `resume_writing`.
        self._transport.set_write_buffer_limits(*((64 * KIB, 1) if self.tls else (0, 0)))
        peer = transport.get_extra_info("peername")
        self.address = f"{peer[0]}:{peer[1]}" if peer else "memory"
        self._move("made")

    def connection_lost(self, error: Exception | None) -> None:
        self._end("its connection closed")
        self.arm(None)
        self._totals.output -= self.outbox_size
        self._outbox, self.outbox_size = None, 0
        self._on_lost(self._reason)
        if self.link:
            self.link.close()
            self.link = None

    def arm(self, delay_s: float | None, *call: object) -> None:
        """Sets the connection's one timer to a callback and its arguments. A delay of `None` clears the timer."""
        if self._timer:
            self._timer.cancel()
        self._timer = None if delay_s is None else asyncio.get_running_loop().call_later(delay_s, *call)  # type: ignore[arg-type]

    # Output

    def open_link(self, hub: Hub, ordered: bool) -> Link:
        """Returns the link by which feeds send to this connection. If `ordered`, it merges their events by time."""
        self.link = Link(hub, self, ordered)
        if self.blocked:
            self.link.block()
        fit_for_feeds(self._transport)
        return self.link

    @property
    def backed_up(self) -> bool:
        """Whether to stop making replies. Once the node's total is at its bound, any unsent byte is too much."""
        return self.outbox_size > (MAX_OUTBOX_BYTES if self._totals.output < MAX_BUFFERED_BYTES else 0)

    def direct(self) -> Callable[[bytes], int] | None:
        """The socket's own `send`, or `None` if bytes may not bypass the transport now."""
        return self._send if self._direct else None

    def write(self, frame: bytes) -> bool:
        """Like `send`, for one frame."""
        return self.send([frame])

    def send(self, frames: Sequence[bytes | memoryview]) -> bool:
        """Sends or queues the frames, without copying large ones. Returns false if the socket is now full.

        Once the connection is no longer open, it discards them and returns true.
        """
        if self._direct or (self.tls and STATES[self._state].direct and not self._transport.is_closing()):
            if len(frames) == 1 and len(frames[0]) <= MAX_PIECE_BYTES:
                self._transport.write(frames[0])
                return not self.blocked
            if sum(map(len, frames)) < JOIN_BELOW_BYTES:
                self._transport.write(b"".join(frames))
                return not self.blocked
            may_gather = self._direct and len(frames) < MAX_FRAMES_PER_WRITE
            if may_gather and not (frames := send_what_fits(self._socket, frames)):
                return True
        if not self.open:
            return True
        size, totals = sum(map(len, frames)), self._totals
        self._excess = self._excess + size if self.backed_up else 0
        if self._excess > (MAX_EXCESS_BYTES if totals.output < MAX_BUFFERED_BYTES else MAX_EXCESS_WHEN_FULL_BYTES):
            self.cut_off("it sends requests and reads no replies")
            return True
        if self._outbox is None:
            self._outbox = deque()
        # Each frame costs some tens of bytes beyond those counted, so small ones are joined.
        self._outbox += [b"".join(frames)] if size < JOIN_BELOW_BYTES else frames
        self.outbox_size += size
        totals.output += size
        self._write_outbox()
        return not self.blocked

    def pause_writing(self) -> None:
        self._move("full")
        if self.link:
            self.link.block()

    def resume_writing(self) -> None:
        self._move("room")
        self._write_outbox()
        if self._move("shut"):
            self._shut()
        elif self.link and self.open and not self.blocked:
            self.link.unblock()

    def _write_outbox(self) -> None:
        outbox = self._outbox
        while outbox and not self.blocked and not self._transport.is_closing():
            data = _take_piece(outbox)
            self.outbox_size -= (size := len(data))
            self._totals.output -= size
            self._transport.write(data)

    # Closing

    def finish(self, reason: str) -> None:
        """Stops serving input, and closes once the outbox is sent. It aborts if that takes `STUCK_SECONDS`."""
        if self._move("finish"):
            self._reason = reason
            self._drop_input()
            self.arm(STUCK_SECONDS, self._transport.abort)
            self._on_finish(reason)
            if self._move("shut"):
                self._shut()

    def cut_off(self, reason: str) -> None:
        """Closes at once, and discards whatever is unsent."""
        self._end(CutOff(f"cut off: {reason}"))
        self._transport.abort()

    def _end(self, reason: str) -> None:
        self._move("end")
        self._reason = self._reason or reason
        self._drop_input()

    def _shut(self) -> None:
        """Half-closes, and waits for the peer. A close with input unread sends a reset, which can lose the reply."""
        self.arm(self._linger_s, self._transport.close)
        if self._transport.can_write_eof() and not self._transport.is_closing():
            try:
                self._transport.write_eof()
            except OSError:
                self._transport.abort()
            except RuntimeError:  # uvloop closes a transport whose opening is cancelled, and does not tell its protocol
                self.connection_lost(None)

    # Hooks

    def data_received(self, data: bytes) -> None:
        """Takes bytes from the peer."""

    def eof_received(self) -> bool | None:
        """The peer has shut down its side. Returns whether to keep this side open."""
        return False

    def busy(self) -> bool:
        """Whether a node that is stopping should wait for this connection to answer its peer."""
        return False

    def _drop_input(self) -> None:
        """Frees the input that has not been served, since none will be. It may be called more than once."""

    def _on_finish(self, reason: str) -> None:
        """An orderly close has begun, and no new frame is accepted."""

    def _on_lost(self, reason: str) -> None:
        """The socket has closed, whether or not `_on_finish` was called. The link is closed just after this."""


def _take_piece(outbox: deque[bytes | memoryview]) -> bytes | memoryview:
    """Removes the bytes for one write from an outbox that is not empty. It joins small frames and splits large ones."""
    pieces, size = [], 0
    while outbox and size < JOIN_BELOW_BYTES:
        piece = outbox.popleft()
        if len(piece) > MAX_PIECE_BYTES:
            outbox.appendleft(memoryview(piece)[2 * JOIN_BELOW_BYTES :])
            piece = memoryview(piece)[: 2 * JOIN_BELOW_BYTES]
        pieces.append(piece)
        size += len(piece)
    return b"".join(pieces) if pieces[1:] else piece


def send_what_fits(sock: socket.socket, frames: Sequence[bytes | memoryview]) -> list[bytes | memoryview]:
    """Writes frames past an empty transport, in one system call and without copying them. Returns what is left.

    `Transport.writelines` would do, but some Pythons, such as 3.12.1 and 3.13.0, report no full socket from it.
    """
    try:
        taken = sock.sendmsg(frames)
    except OSError:  # the socket is full; or it is broken, which the transport will find and handle
        taken = 0
    for at, frame in enumerate(frames):
        if taken < len(frame):
            return [memoryview(frame)[taken:], *frames[at + 1 :]]
        taken -= len(frame)
    return []


def fit_for_feeds(transport: asyncio.Transport) -> None:
    """Limits the kernel's unsent bytes, and turns on TCP keepalive, which finds a dead peer in about 30 s.

    Events that are already in the kernel's buffer cannot be dropped or conflated by a receiver's policy.
    """
    sock = transport.get_extra_info("socket")
    with contextlib.suppress(OSError, AttributeError):  # not TCP, or not on this system
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, UNSENT_IN_KERNEL_BYTES)
        for option, value in ((socket.TCP_KEEPIDLE, 10), (socket.TCP_KEEPINTVL, 5), (socket.TCP_KEEPCNT, 4)):
            sock.setsockopt(socket.IPPROTO_TCP, option, value)
