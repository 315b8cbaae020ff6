"""A browser's feed, as SSE or over a WebSocket. Either is an ordinary receiver, alone on its connection."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from typing import cast

from websockets import Headers, Request
from websockets.frames import Frame, Opcode
from websockets.protocol import State
from websockets.server import ServerProtocol

from seawall.base.names import format_position
from seawall.engine import contract as ops
from seawall.errors import Denied, Error, Invalid
from seawall.feeds.window import Window
from seawall.node.node import Node
from seawall.node.subscriptions.rules import RequestedOptions
from seawall.node.subscriptions.subscription import Caller, Start, Subscription
from seawall.server.web.call import Call
from seawall.server.web.connection import WebConnection
from seawall.server.web.messages import CLOSE, Refused, head
from seawall.wire.web import events as web_events
from seawall.wire.web import requests as web_requests
from seawall.wire.web.events import HEARTBEAT_EVERY_S, Style, WebFraming
from seawall.wire.web.requests import BROWSER, FeedQuery
from seawall.wire.web.responses import CLOSE_FOR_GOOD, CLOSE_FOR_NOW, SSE_HEADERS, Response, passes

SILENT_BEATS = 4
"""A WebSocket is cut off once it has sent nothing, not even a pong, for this many heartbeats."""

_quiet = logging.Logger("seawall.websocket", logging.CRITICAL)  # the library would log URLs, and so tickets


async def subscribe(call: Call) -> Response | None:
    return await _open(call, (ops.TOPICS, call.name))


async def watch(call: Call) -> Response | None:
    return await _open(call, (0, call.name))


async def _open(call: Call, log: ops.LogId) -> Response | None:
    """Turns the connection into a stream. It returns a response only for HEAD, which opens no feed."""
    request, node, rights = call.request, call.port.node, call.gateway.rights
    if request.method == b"HEAD":
        return Response(200, SSE_HEADERS)
    asked = web_requests.feed_query(call.query, request.header(b"last-event-id"), request.upgrades)
    browser = WebSocket(call) if request.upgrades else Browser(call)
    own = RequestedOptions(
        name=asked.name, role=BROWSER, on_slow=asked.on_slow, max_lag=asked.max_lag, max_age=asked.max_age
    )
    requested = rights.requested(own)
    since, durable = (text.encode(errors="surrogateescape") if text else None for text in (asked.since, asked.durable))
    start = await node.prepare(log, requested, since, durable and rights.durable(durable), 0, ops.TIMEOUT_S)
    if call.connection.open:
        browser.attach(node, start, requested, asked, rights.expires)
    return None


class Browser:
    """The `Stream` that joins one connection to one receiver. It speaks SSE; `WebSocket` extends it."""

    __slots__ = ("_connection", "_expiry", "_greeting", "_receiver")
    style: Style = "sse"

    def __init__(self, call: Call) -> None:
        self._connection: WebConnection = call.connection
        self._greeting = head(200, SSE_HEADERS, call.headers, CLOSE)
        self._receiver: Subscription | None = None
        self._expiry: asyncio.TimerHandle | None = None

    def attach(self, node: Node, start: Start, requested: RequestedOptions, asked: FeedQuery, expires: float) -> None:
        """Sends the greeting and starts the receiver. `expires` is the Unix time at which its ticket ends."""
        feed, connection = start.feed, self._connection
        position = None
        if start.afresh is None:
            position = format_position(feed.epoch, (start.cursor or feed.head).number).decode()
        opening = web_events.opening(self.style, position, start.options.policy, start.options.max_lag)
        link = connection.become_stream(self, self._greeting + opening)
        self._greeting = b""
        framing = WebFraming(self.style, feed.is_map, feed.epoch, tells_state=bool(asked.credit))
        window = Window(min(asked.credit, start.options.max_lag or asked.credit)) if asked.credit else None
        self._receiver = node.attach(
            start, Caller(link, connection.address, self._gone), requested, framing, framing, window
        )
        if start.durable is not None:
            node.durables.hold(self._receiver, start.durable)
        if expires < math.inf:
            expired = Denied("the ticket has expired")
            self._expiry = asyncio.get_running_loop().call_later(expires - time.time(), self.end, expired)

    def received(self, data: bytes) -> None:
        """Ignores input, since SSE carries nothing from the browser."""

    def beat(self) -> None:
        self._connection.send([web_events.SSE_HEARTBEAT])

    def closed(self, reason: str) -> None:
        if self._expiry:
            self._expiry.cancel()
        if self._receiver:
            self._receiver.close(reason)

    def end(self, error: Error, quietly: bool = False) -> None:
        """Ends the feed. With `quietly`, no error event is sent, and the browser simply reconnects."""
        if not quietly:
            self._connection.send([web_events.framed(self.style, web_events.error_event(error))])
        self._hang_up(str(error), passes(error))

    def _hang_up(self, reason: str, may_return: bool) -> None:
        self._connection.finish(reason)

    def _gone(self, receiver: Subscription) -> None:
        """The receiver has ended. Its last notice, which gives the reason, is sent after this, so the close waits."""
        self._receiver = None
        asyncio.get_running_loop().call_soon(self._told_why, receiver)

    def _told_why(self, receiver: Subscription) -> None:
        error = cast(WebFraming, receiver.notices).ended_by
        self._hang_up(receiver.health.reason, not error or passes(error))


class WebSocket(Browser):
    """A feed over a WebSocket, on which the browser can also grant credit and acknowledge positions.

    The `websockets` library handles the handshake, input and control frames. Events bypass it, since `WebFraming`
    frames them once for all receivers.
    """

    __slots__ = ("_message", "_node", "_protocol", "_quiet_beats")
    style = "websocket"

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        headers = Headers()
        for name, value in call.request.headers.items():
            if name in (b"connection", b"upgrade", b"sec-websocket-key", b"sec-websocket-version"):
                headers[name.decode()] = value.decode("ascii", "backslashreplace")
        answer = (handshake := ServerProtocol(logger=_quiet)).accept(Request("/", headers))
        cause = str(handshake.handshake_exc)
        _dismantle(handshake)
        if answer.status_code != 101:
            raise Refused(400, "invalid", f"this is no WebSocket handshake: {cause}")
        self._greeting, self._node, self._quiet_beats = answer.serialize(), call.port.node, 0
        self._message = b""  # the fragments of the current message, whose total size the library limits

    def attach(self, node: Node, start: Start, requested: RequestedOptions, asked: FeedQuery, expires: float) -> None:
        self._protocol = ServerProtocol(state=State.OPEN, max_size=web_requests.MAX_CLIENT_MESSAGE_BYTES, logger=_quiet)
        super().attach(node, start, requested, asked, expires)

    def closed(self, reason: str) -> None:
        super().closed(reason)
        _dismantle(self._protocol)

    def received(self, data: bytes) -> None:
        if not self._connection.open:
            return
        self._quiet_beats = 0
        self._protocol.receive_data(data)
        try:
            for frame in self._protocol.events_received():
                if isinstance(frame, Frame) and frame.opcode in (Opcode.TEXT, Opcode.BINARY, Opcode.CONT):
                    self._message += frame.data
                    if frame.fin:
                        message, self._message = self._message, b""
                        self._told(web_requests.client_message(message))
        except Invalid as error:
            self.end(error)
        self._flush()

    def beat(self) -> None:
        """Sends a ping frame. Scripts cannot see those, so a browser that grants credit also gets a ping event."""
        self._quiet_beats += 1
        if self._quiet_beats > SILENT_BEATS:
            self._connection.cut_off(f"it answered no ping for {SILENT_BEATS * HEARTBEAT_EVERY_S} s")
            return
        self._protocol.send_ping(b"")
        self._flush()
        if self._receiver and self._receiver.window:
            self._connection.send([web_events.text_frame(web_events.PING)])

    def _told(self, message: web_requests.ClientMessage) -> None:
        if not (receiver := self._receiver):
            return
        if message.taken is not None:
            if not receiver.window:
                raise Invalid("open the feed with ?credit= to grant credit")
            receiver.grant(message.taken, min(message.window, receiver.options.max_lag or message.window), 0)
        if message.ack is not None:
            if receiver.durable is None:
                raise Invalid("only a durable receiver has a position to store")
            number = web_requests.acked_number(message.ack, receiver.cursor.number)
            self._node.durables.save_soon(receiver, receiver.durable, number)

    def _hang_up(self, reason: str, may_return: bool) -> None:
        if self._protocol.state is State.OPEN:
            self._protocol.send_close(CLOSE_FOR_NOW if may_return else CLOSE_FOR_GOOD)
        self._flush()
        self._connection.finish(reason)

    def _flush(self) -> None:
        """Sends the library's frames. While the socket is full, pings and pongs are dropped, so none pile up."""
        writes, is_open = self._protocol.data_to_send(), self._protocol.state is State.OPEN
        if writes and not (is_open and self._connection.blocked):
            self._connection.send(writes)
        if self._protocol.close_expected() and b"" in writes:
            self._connection.finish("it closed its WebSocket")


def _dismantle(protocol: ServerProtocol) -> None:
    """Breaks the protocol's reference cycles, through its parser and its exceptions, so that it is freed at once."""
    protocol.parser.close()
    for error in (protocol.parser_exc, protocol.handshake_exc):
        if error:
            error.__traceback__ = error.__cause__ = error.__context__ = None
