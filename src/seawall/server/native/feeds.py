"""A native connection's feeds, and its requests about receivers."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any, cast, get_args

import msgspec

from seawall.base.limits import MAX_LABEL_BYTES
from seawall.base.names import readable, shown
from seawall.engine.contract import TIMEOUT_S, TOPICS
from seawall.errors import Closed, Denied, Invalid
from seawall.events import Policy, Transport
from seawall.feeds.faults import CutOff
from seawall.feeds.policies import POLICIES
from seawall.feeds.window import Window
from seawall.node.subscriptions.rules import RequestedOptions
from seawall.node.subscriptions.subscription import Caller, Start, Subscription, kind_of
from seawall.server.native.requests import MAX_TTL_MS, Scope, exactly, map_name, number
from seawall.server.resp.connection import Connection
from seawall.server.udp.member import Member
from seawall.wire import resp
from seawall.wire.resp.framing import NativeFraming
from seawall.wire.web.events import RelayedFraming, Style

_LABELS = (b"name", b"role", b"durable")
_DELIVERY_OPTIONS = (b"on_slow", b"max_lag", b"max_age", b"transport")
_OPTIONS = (*_LABELS, *_DELIVERY_OPTIONS, b"since", b"claim", b"paused", b"window", b"frames", b"held")

Answer = Coroutine[Any, Any, resp.Value]
Prepare = Callable[[], Awaitable[Start]]
"""Waits for all that a new feed needs, and returns where it starts."""


class NativeFeeds:
    """Opens, steers and closes the feeds of one native connection, each known by its request's id."""

    def __init__(self, connection: Connection, scope: Scope) -> None:
        self._connection, self._node, self._rights = connection, scope.node, scope.rights
        self.caller = Caller(connection.open_link(scope.node.hub, ordered=False), connection.address, self._gone)
        self._by_id: dict[int, Subscription] = {}
        self._ids: dict[Subscription, int] = {}
        self._opening: dict[int, bool] = {}  # feeds not yet answered, and whether each is to start paused
        self._awaited: dict[Subscription, int] = {}  # the id of the write that each receiver's handler waits for
        self._proving: dict[int, asyncio.Event] = {}  # set to stop waiting for a UDP feed's proof of its path
        self._dismissals: dict[Subscription, Callable[[], None]] = {}  # each removes a receiver from the UDP port
        self.timeout = TIMEOUT_S
        """In seconds. The session sets it before it calls one of `requests`."""
        self.requests: dict[bytes, Callable[[int, list[bytes]], Answer]] = {
            b"SW.SUBSCRIBE": lambda id, arguments: self._open(id, TOPICS, arguments),
            b"SW.WATCH": lambda id, arguments: self._open(id, scope.db, arguments),
            b"SW.PAUSE": lambda id, arguments: self._tell(Subscription.pause, arguments),
            b"SW.RESUME": lambda id, arguments: self._tell(Subscription.resume, arguments),
            b"SW.RECEIVERS": lambda id, arguments: self._receivers(arguments),
            b"SW.DURABLES": lambda id, arguments: self._durables(),
            b"SW.TRAFFIC": lambda id, arguments: self._traffic(),
            b"SW.FORGET": lambda id, arguments: self._forget(*exactly(2, arguments)),
        }

    def credit(self, id: int, taken: int, window: int, stale: int) -> None:
        if (subscription := self._by_id.get(id)) and subscription.window:
            subscription.grant(taken, window, stale)

    def tally(self, id: int, passed: int, conflated: int, lost: int, oldest: int) -> None:
        if isinstance(member := self._by_id.get(id), Member):
            member.tally(passed, conflated, lost, oldest)

    def ahead(self, id: int, request: int) -> None:
        """Notes that the handler of a `block` feed will take no more events until this write is answered."""
        if (subscription := self._by_id.get(id)) and subscription.policy.blocks:
            self._awaited[subscription] = request

    def handlers(self, request: int) -> list[Subscription]:
        """The `block` receivers whose handlers are waiting for this write. Holding it for them would deadlock."""
        return [subscription for subscription, awaited in self._awaited.items() if awaited == request]

    def resync(self, id: int) -> None:
        if subscription := self._by_id.get(id):
            subscription.resync()

    def unsubscribe(self, id: int) -> None:
        self._opening.pop(id, None)
        if proved := self._proving.get(id):
            proved.set()
        if subscription := self._by_id.get(id):
            subscription.close("it unsubscribed")

    def too_slow(self, id: int) -> None:
        if isinstance(member := self._by_id.get(id), Member):
            member.close(CutOff("cut off: its client found it too far behind, under on_slow='disconnect'"))

    def answered(self, id: int) -> None:
        """Finishes opening a feed, once its reply has been sent. These steps can send pushes, which must follow it."""
        subscription = self._by_id.get(id)
        if subscription and id in self._opening:
            if self._opening.pop(id):
                subscription.pause()
            if subscription.durable is not None:
                self._node.durables.hold(subscription, subscription.durable)

    def close(self, reason: str) -> None:
        self._opening.clear()
        for proved in self._proving.values():
            proved.set()
        leaving, dismissals = list(self._ids), list(self._dismissals.values())
        for table in (self._by_id, self._ids, self._awaited, self._dismissals, self.requests):
            table.clear()
        self.caller.on_gone = None  # breaks a reference cycle, as clearing `requests` does
        self._node.departures.add(leaving, reason)
        for dismiss in dismissals:
            dismiss()

    def _open(self, id: int, space: int, arguments: list[bytes]) -> Answer:
        """Checks a request to subscribe or watch, and returns the coroutine that opens the feed."""
        if len(arguments) % 2 == 0:
            raise Invalid("the request takes a name, and then a value for each option")
        if id in self._opening or id in self._by_id or id in self._proving:
            raise Invalid(f"feed {id} is already open")
        log = space, arguments[0] if space == TOPICS else map_name(arguments[0])
        self._rights.require("read", log[1])
        options = dict(zip(arguments[1::2], arguments[2::2], strict=True))
        requested = self._rights.requested(_read_requested_options(options))
        window = Window(number(options.get(b"window", b"0")))
        claim, held = number(options.get(b"claim", b"0")), number(options.get(b"held", b"0"), high=2**32)
        if (style := options.get(b"frames", b"").decode(errors="replace")) not in ("", "sse", "json"):
            raise Invalid("frames must be sse or json")
        since, durable = options.get(b"since"), options.get(b"durable")
        durable = durable and self._rights.durable(durable)
        if requested.transport != "tcp":
            requested = msgspec.structs.replace(requested, may_write=self._rights.has("write", log[1]))
            # Raises now if the rules forbid it, rather than after the wait for the proof.
            self._node.rules.options(kind_of(log), log[1], requested, durable is not None)
        prepare = partial(self._prepare, id, log, requested, since, durable, claim, self.timeout)
        self._opening[id] = options.get(b"paused") == b"1"
        if requested.transport == "tcp":
            return self._opened(id, self._by_tcp(id, requested, window, style, prepare))
        return self._opened(id, self._by_datagram(id, requested, log[1], held, self.timeout, prepare))

    async def _opened(self, id: int, opening: Answer) -> resp.Value:
        try:
            return await opening
        except BaseException:
            self._opening.pop(id, None)
            raise

    async def _prepare(self, id: int, *request: Any) -> Start:
        start = await self._node.prepare(*request) if id in self._opening else None
        if not start or id not in self._opening:
            raise Closed("the feed was ended before it was open")
        return start

    async def _by_tcp(
        self, id: int, requested: RequestedOptions, window: Window, style: str, prepare: Prepare
    ) -> resp.Value:
        start = await prepare()
        feed = start.feed
        framing = RelayedFraming(id, cast(Style, style), feed.is_map, feed.epoch) if style else NativeFraming(id)
        return self._keep(id, self._node.attach(start, self.caller, requested, framing, framing, window), start)

    async def _by_datagram(
        self, id: int, requested: RequestedOptions, topic: bytes, held: int, timeout: float, prepare: Prepare
    ) -> resp.Value:
        """Opens a feed over UDP. The client must first prove that datagrams reach it."""
        udp, notices = self._connection.port.udp, NativeFraming(id)
        if not udp:
            raise Denied(f"transport={requested.transport!r} is off: the node's settings have no udp_port")
        guest, path = udp.invite(topic, multicast=requested.transport == "multicast")
        self._proving[id] = guest.proved
        try:
            if id in self._opening:
                self._connection.write(notices.path(path))
                await udp.wait_for_proof(guest, timeout)
            start = await prepare()
        except BaseException:
            udp.dismiss(guest)
            raise
        finally:
            self._proving.pop(id, None)
        member = cast(Member, self._node.attach(start, self.caller, requested, notices, notices, kind=Member))
        member.held = held if start.afresh is None else 0
        self._dismissals[member] = partial(udp.dismiss, guest)
        return self._keep(id, member, start) | udp.admit(guest, member)

    def _keep(self, id: int, subscription: Subscription, start: Start) -> dict[str, resp.Value]:
        """Records an open feed, and returns the reply to the request that opened it."""
        self._by_id[id], self._ids[subscription] = subscription, id
        return {
            "epoch": start.feed.epoch,
            "after": subscription.cursor.number,
            "head": start.feed.head.number,
            "afresh": int(start.afresh is not None),
            "on_slow": start.options.policy,
            "max_lag": start.options.max_lag,
            "max_age": round(start.options.max_age * 1000),
            "claim": start.claim,
        }

    def _gone(self, subscription: Subscription) -> None:
        del self._by_id[self._ids.pop(subscription)]
        self._awaited.pop(subscription, None)
        if dismiss := self._dismissals.pop(subscription, None):
            dismiss()

    async def _tell(self, action: Callable[[Subscription], None], arguments: list[bytes]) -> int:
        subscription = self._by_id.get(number(exactly(1, arguments)[0]))
        if subscription:
            action(subscription)
        return int(subscription is not None)

    async def _receivers(self, arguments: list[bytes]) -> bytes:
        self._rights.require_all("admin")
        node, after = exactly(2, arguments)
        return msgspec.json.encode(await self._node.roster.page(readable(node), number(after)))

    async def _traffic(self) -> bytes:
        self._rights.require_all("admin")
        return msgspec.json.encode(await self._node.traffic.report())

    async def _durables(self) -> bytes:
        self._rights.require_all("admin")
        return msgspec.json.encode(await self._node.durables.all())

    async def _forget(self, topic: bytes, name: bytes) -> int:
        self._rights.require("admin", topic)
        return await self._node.durables.remove(topic, name)


def _read_requested_options(options: dict[bytes, bytes]) -> RequestedOptions:
    for option, value in options.items():
        if option not in _OPTIONS:
            raise Invalid(f"{shown(option)} is not an option of a feed")
        if option in _LABELS and len(value) > MAX_LABEL_BYTES:
            raise Invalid(f"{option.decode()} may have {MAX_LABEL_BYTES} bytes")
    name, role, on_slow = (
        options.get(key, b"").decode(errors="surrogateescape") for key in (b"name", b"role", b"on_slow")
    )
    if b"on_slow" in options and on_slow not in POLICIES:
        raise Invalid(f"on_slow={shown(on_slow)} is not a policy: choose one of {', '.join(POLICIES)}")
    if (transport := options.get(b"transport", b"tcp").decode(errors="replace")) not in get_args(Transport):
        raise Invalid(f"transport={shown(transport)} is not one of {', '.join(get_args(Transport))}")
    return RequestedOptions(
        transport=cast(Transport, transport),
        name=name,
        role=role or "client",
        on_slow=cast(Policy, on_slow) if on_slow else None,
        max_lag=number(options.get(b"max_lag", b"0")),
        max_age=number(options.get(b"max_age", b"0"), high=MAX_TTL_MS) / 1000,
    )
