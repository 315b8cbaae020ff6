"""A subscription that the connection sets up and ends, and whose messages come by datagram."""

import asyncio
import contextlib
import ipaddress
import logging
import math
import socket
from random import Random
from time import monotonic
from typing import Any

from seawall.base.limits import MIB
from seawall.base.names import UNKNOWN_POSITION, shown
from seawall.client.codec import Codec
from seawall.client.connection.session import Session
from seawall.client.feeds.options import FeedOptions
from seawall.client.feeds.subscription import ReceiverHealth, Subscription
from seawall.client.udp.backlog import Backlog, Tally
from seawall.client.udp.tuner import Tuner
from seawall.errors import TooSlow, Unavailable
from seawall.wire.udp.alarm import Alarm, LoopClock
from seawall.wire.udp.recovery import Hole
from seawall.wire.udp.seal import Seal
from seawall.wire.udp.sockets import new_socket

log = logging.getLogger("seawall.client")

TALLY_EVERY_S = 0.1
SILENT_TALLIES = 50
"""After this many periods of `TALLY_EVERY_S` with no datagram, it subscribes again."""
_READ_AT_ONCE = 1024
_LARGEST_BYTES = 9216

RECEIVE_BUFFER_BYTES = 8 * MIB
"""The system may grant less. Whatever overflows it has to be repaired."""


class DatagramSubscription(Subscription):
    """Owns the sockets and the timer. Datagrams go through a `Tuner` and a `Backlog` to the usual inbox."""

    def __init__(self, session: Session, options: FeedOptions, codec: Codec) -> None:
        super().__init__(session, options, codec)
        self._sockets: list[socket.socket] = []
        self._tuner: Tuner | None = None
        self._backlog: Backlog | None = None
        self._alarm, self._tally_at = Alarm(LoopClock()), math.inf
        self._tally = self._before = Tally()  # the last one sent, and the backlog's when this subscription began
        self._silent = 0

    def open(self, deadline: float) -> asyncio.Future[Any]:
        answer = super().open(deadline)
        assert self._request
        id = self._request.id
        self._session.feeds[id] = self  # the path is pushed ahead of the reply

        def answered(_: object) -> None:
            if answer.cancelled() or answer.exception():
                self._session.feeds.pop(id, None)
                self._tune_out()

        answer.add_done_callback(answered)
        return answer

    def set_paused(self, paused: bool) -> asyncio.Future[None]:
        if self._backlog:
            self._backlog.paused = paused
            self._backlog.hand_over(monotonic())
        return super().set_paused(paused)

    def end(self) -> None:
        self._send_tally()
        self._tune_out()
        self._backlog = None
        if self._id and isinstance(self.error, TooSlow):
            self._session.signal(b"SW.TOOSLOW", self._id)
        super().end()

    def pushed(self, frame: list[Any]) -> None:
        if frame[0] == b"path":
            self._tune_in(frame[2])
        elif frame[0] == b"key" and self._tuner:
            self._tuner.add_key(frame[2], frame[3], monotonic())
            self._listen()
        elif frame[0] == b"muted" and self._tuner:
            self._tuner.mute(frame[2] / 1000, monotonic())
            self._listen()
        elif frame[0] == b"epoch" and self._tuner:
            super().pushed(frame)
            self._tuner.add_epoch(frame[2], monotonic())
            self._listen()
        elif frame[0] == b"end":
            self._tune_out()
            super().pushed(frame)
        elif frame[0] == b"state":
            super().pushed(frame)

    def _reopen(self, attempt: int) -> None:
        self._tune_out()
        if self._request and not self._request.answer.done():
            self._session.feeds[self._request.id] = self  # the session sends that request again
        else:
            super()._reopen(attempt)

    def _command(self, since: str | None) -> tuple[bytes, list[Any]]:
        """Resumes after the end of the backlog, which is kept because a group cannot send it all again."""
        if not self._backlog:
            return super()._command(since)
        self._before = self._backlog.tally
        name, arguments = super()._command(self.inbox.position(self._backlog.after))
        return name, [*arguments, "held", self._backlog.waiting]

    def _opened(self, reply: dict[bytes, Any], since: str | None) -> None:
        assert self._tuner and self.policy
        now, after = monotonic(), reply[b"after"]
        options = self.policy, reply[b"max_lag"], reply[b"head"]
        if self._backlog and not reply[b"afresh"]:
            self._backlog.use_effective_options(*options)
            self.inbox.use_effective_options(reply)
        else:
            self._backlog, self._before = Backlog(*options, after, super().pushed), Tally()
            self._backlog.paused = self._paused
            super()._opened(reply, since)
            if reply[b"afresh"]:
                self._backlog.add([Hole(None, after, UNKNOWN_POSITION)], now)
        self._tally, self._tally_at, self._silent = Tally(), now + TALLY_EVERY_S, 0
        self._tuner.add_epoch(reply[b"epoch"], now)
        for id, key in reply[b"keys"]:
            self._tuner.add_key(id, key, now)
        timeout_s = min(reply[b"repair_age"], reply[b"max_age"] or math.inf) / 1000
        self._tuner.start(reply[b"seq"], timeout_s, self._backlog, now)
        self._alarm.set(now, self._listen)

    def _send_credit(self, taken: int, window: int, stale: int) -> None:
        if self._backlog:
            self._backlog.grant(taken, window, stale, monotonic())

    def _tune_in(self, path: dict[bytes, Any]) -> None:
        """Opens the sockets for the path that the node has offered, and starts saying hello."""
        assert self._request
        local, peer = self._session.ends
        node, group = (peer[0], path[b"port"], *peer[2:]), path.get(b"group", b"").decode()
        try:
            self._sockets.append(own := own_socket(node))
            if group:
                self._sockets.append(group_socket(group, path[b"group_port"], local[0], path[b"interface"].decode()))
        except OSError as error:
            what = f"join the multicast group {group}" if self._sockets else "open a UDP socket"
            self._session.signal(b"SW.UNSUBSCRIBE", self._request.id)
            if not self._request.answer.done():
                self._request.answer.set_exception(Unavailable(f"this machine cannot {what}: {error.strerror}"))
            return

        def send(datagram: bytes) -> None:
            with contextlib.suppress(OSError):  # treated as a loss in the network, and sent again in the same way
                own.sendto(datagram, node)

        self._tuner = Tuner(Seal(path[b"id"], path[b"key"]), send, Random())
        for sock in self._sockets:
            self._session.loop.add_reader(sock.fileno(), self._listen)
        self._listen()

    def _tune_out(self) -> None:
        for sock in self._sockets:
            self._session.loop.remove_reader(sock.fileno())
            sock.close()
        self._alarm.clear()
        self._sockets, self._tuner, self._tally_at = [], None, math.inf

    def _listen(self) -> None:
        """Reads the sockets, and then does what is due.

        Reading comes first, so that no piece is asked for, or given up on, while it waits in a socket.
        """
        tuner, now = self._tuner, monotonic()
        assert tuner
        for sock in self._sockets:
            try:
                for _ in range(_READ_AT_ONCE):
                    tuner.heard(sock.recv(_LARGEST_BYTES), now)
            except OSError:
                pass
        try:
            tuner.attend(now)
        except TooSlow as error:
            self._fail(error)
            return
        if now >= self._tally_at:
            self._tally_at = now + TALLY_EVERY_S
            self._send_tally()
            self._silent, tuner.fresh = 0 if tuner.fresh else self._silent + 1, False
        if self._silent >= SILENT_TALLIES:
            self._start_over()
        else:
            self._alarm.set(min(tuner.due, self._tally_at), self._listen)

    def _send_tally(self) -> None:
        if self._backlog and self._id and (tally := self._backlog.tally.since(self._before)) != self._tally:
            self._tally = tally
            self._session.signal(b"SW.TALLY", self._id, *tally)

    def _start_over(self) -> None:
        """Subscribes again, because the connection works but no datagrams arrive, not even heartbeats."""
        cause = f"no datagram has come for {SILENT_TALLIES * TALLY_EVERY_S:g} s"
        log.warning("%s on the topic %s; subscribing again until they do", cause, shown(self._options.feed))
        self.health, self._silent = ReceiverHealth("slow", cause), 0
        self._session.signal(b"SW.UNSUBSCRIBE", self._id)
        del self._session.feeds[self._id]
        self.disconnected()


def own_socket(node: Any) -> socket.socket:
    """The subscription's unicast socket. It is not connected, since a node may answer from another of its addresses."""
    family = socket.AF_INET6 if ":" in node[0] else socket.AF_INET
    with new_socket(family, socket.SO_RCVBUF, RECEIVE_BUFFER_BYTES) as sock:
        return sock


def group_socket(group: str, port: int, local: str, nodes_interface: str) -> socket.socket:
    """Joins on the interface that leads to the node, or on the node's own if that is on this machine."""
    address = ipaddress.ip_address(local)
    interface = nodes_interface if address.is_loopback else local if address.version == 4 else "0.0.0.0"
    with new_socket(socket.AF_INET, socket.SO_RCVBUF, RECEIVE_BUFFER_BYTES) as sock:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.bind((group, port))
        membership = socket.inet_aton(group) + socket.inet_aton(interface)
        sock.setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, membership)
    return sock
