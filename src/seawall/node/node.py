"""Joins an engine to the feeds. Writes go down to the engine, and come back as records for the receivers."""

import asyncio
from collections.abc import Callable, Sequence
from itertools import count, islice

from msgspec import Struct

from seawall.engine import contract as ops
from seawall.errors import Invalid, Overloaded
from seawall.events import Alert, ReceiverInfo, State
from seawall.feeds.batch import Mark
from seawall.feeds.feed import Feed
from seawall.feeds.hub import TICK, Hub
from seawall.feeds.receiver import Receiver
from seawall.feeds.terms import Terms
from seawall.feeds.window import Window
from seawall.node.alerts import Alerts
from seawall.node.calls import call
from seawall.node.durables import Durables
from seawall.node.following import Followed, Following
from seawall.node.holding import Holding, Waiter
from seawall.node.patterns import Patterns, PatternSubscription
from seawall.node.rules import Rules, Wish
from seawall.node.subscription import Caller, Subscription, kind_of
from seawall.wire.framing import Framing, Notices
from seawall.wire.names import parse_position
from seawall.wire.records import Record

MAX_RECEIVERS = 1_000_000


class Start(Struct, frozen=True):
    """Where a new receiver is to begin: at a mark, or else afresh, and why."""

    feed: Followed
    terms: Terms
    mark: Mark | None = None
    afresh: str | None = None
    durable: bytes | None = None
    claim: int = 0


class Node:
    def __init__(self, engine: ops.Engine, rules: Rules, feed_memory: int, durable_expiry: float) -> None:
        self._loop = asyncio.get_running_loop()
        self.engine = engine
        self.read = engine.read
        self.rules = rules
        self.hub = hub = Hub(feed_memory, engine.now, self._loop.call_soon, self)
        self.following = Following(engine, hub)
        self.patterns = Patterns(engine, hub)
        self.holding = Holding(engine, hub, self.following.feeds)
        self.durables = Durables(engine, durable_expiry)
        self.alerts = Alerts(engine)
        self.subscriptions: dict[int, Subscription] = {}
        self._listed: dict[int, Subscription | PatternSubscription] = {}  # by id, rising
        self._ids = count(1)
        engine.start(self)
        self._timer = self._loop.call_later(TICK, self._tick)

    @property
    def may_hold(self) -> bool:
        """Whether some writes may have to wait."""
        return bool(self.hub.gated or self.holding.lines)

    def write(
        self,
        batch: Sequence[ops.Op],
        done: ops.Done,
        timeout: float,
        caller: Caller | None = None,
        handlers: Sequence[Subscription] = (),
    ) -> Waiter | None:
        if self.hub.gated or self.holding.lines:
            return self.holding.write(batch, done, timeout, caller, handlers)
        self.engine.write(batch, done)
        return None

    def audience(self, topic: bytes) -> int:
        """How many of this node's receivers a message on the topic is for."""
        feed = self.following.feeds.get((ops.TOPICS, topic))
        return (feed.source.direct if feed else 0) + (
            len(self.patterns.matching(topic)) if self.patterns.by_pattern else 0
        )

    def receivers(self, after: int, limit: int) -> list[ReceiverInfo]:
        now = self.hub.now()
        return [self._listed[id].info(now) for id in islice(filter(after.__lt__, self._listed), limit)]

    def add_pattern(self, subscription: PatternSubscription) -> None:
        """The engine must then be told, by `patterns.follow`."""
        subscription.id = next(self._ids)
        self._listed[subscription.id] = subscription
        self.patterns.add(subscription)

    def remove_pattern(self, subscription: PatternSubscription, reason: str) -> None:
        del self._listed[subscription.id]
        self.patterns.remove(subscription, reason)

    def check_room(self, more: int) -> None:
        if len(self.subscriptions) + more > MAX_RECEIVERS:
            raise Overloaded(f"the node has its limit of {MAX_RECEIVERS:,} receivers", retry_after=5)

    async def prepare(
        self, log: ops.LogId, wish: Wish, since: bytes | None, durable: bytes | None, claim: int
    ) -> Start:
        """Does all that a subscription has to wait for. `attach` must follow at once."""
        position = None if since is None else parse_position(since)
        terms = self.rules.terms(kind_of(log), log[1], wish)
        if durable is not None and log[0] != ops.TOPICS:
            raise Invalid("only a topic can have a durable receiver: a watcher gets the whole map when it starts")
        self.check_room(1)
        (feed,) = await self.following.open([log])
        cursor = None if durable is None else await self.durables.claim(log[1], durable, claim)
        if cursor and not position:
            position = cursor.epoch, cursor.number

        mark, afresh = None, "" if feed.is_map else None
        if position:
            (place,) = await call(self.read, ops.Locate(log, *position))
            if place and position[1] < feed.floor.number and feed.is_map:
                place = None
            if place:
                mark, afresh = Mark(position[1], *place), None
            else:
                mark, afresh = None if feed.is_map else feed.floor, "the node does not hold that position"
        if cursor and mark and not claim and mark.number != cursor.number:
            await call(self.engine.write, ops.SaveCursor(log[1], cursor.name, cursor.claim, mark.number))
        if self.following.feeds.get(log) is not feed:
            raise Overloaded("the node took too long to open the feed")
        if mark is feed.floor:
            mark = Mark(mark.number, mark.offset, self.hub.now())
        return Start(feed, terms, mark, afresh, durable, cursor.claim if cursor else 0)

    def attach(
        self,
        start: Start,
        caller: Caller,
        wish: Wish,
        framing: Framing,
        notices: Notices | None = None,
        window: Window | None = None,
        pattern: bytes | None = None,
    ) -> Subscription:
        """Nothing is sent to it before the next turn of the loop."""
        feed = start.feed
        receiver = Subscription(feed, caller.link, start.terms, start.mark or feed.head, framing, notices, window)
        receiver.id, receiver.log, receiver.caller, receiver.wish = next(self._ids), feed.source.log, caller, wish
        receiver.durable, receiver.claim, receiver.pattern = start.durable, start.claim, pattern
        receiver.answered = 0
        self.subscriptions[receiver.id] = receiver
        if pattern is None:
            self._listed[receiver.id] = receiver
            feed.source.direct += 1
        if start.afresh is not None:
            receiver.start_afresh(start.afresh)
        return receiver

    async def drain(self, drained: Callable[[], bool], patience: float) -> None:
        """Answers the writes that wait, and gives the receivers that keep up time to get what was acknowledged."""
        deadline = self._loop.time() + patience
        while self._loop.time() < deadline:
            await asyncio.sleep(0.01)
            self.holding.close()
            if drained() and not any(r.state == "live" and r.unsent for r in self.subscriptions.values()):
                break

    async def close(self) -> None:
        self._timer.cancel()
        self.alerts.tick()
        await self.engine.close()

    def _tick(self) -> None:
        self._timer = self._loop.call_later(TICK, self._tick)
        for part in (self.hub, self.patterns, self.following, self.durables, self.alerts):
            part.tick()

    # As the engine's listener

    def appended(self, log: ops.LogId, epoch: bytes, record: Record) -> None:
        feed = self.following.feeds.get(log)
        if self.patterns.by_pattern and log[0] == ops.TOPICS and (matching := self.patterns.matching(log[1])):
            feed = self.following.heard_of(log, epoch, record.after, record.offset)
            feed.head.stamp = record.stamps[0]  # a new receiver takes its place in its link's line by this
            self.patterns.attach(feed, matching)
        if feed and feed.head.number == record.after:
            feed.append(record)

    def trimmed(self, log: ops.LogId, floor: int, offset: int) -> None:
        if feed := self.following.feeds.get(log):
            feed.trimmed(floor, offset)

    # As the feeds' observer

    def state_changed(self, receiver: Receiver, previous: State) -> None:
        assert isinstance(receiver, Subscription) and isinstance(receiver.feed, Followed)
        now = self.hub.now()
        if receiver.health.reason:  # a pattern's receiver on a topic that has gone quiet leaves without one
            self.alerts.raise_alert(Alert(time=now / 1e6, previous=previous, receiver=receiver.info(now)))
        if receiver.state == "gone":
            del self.subscriptions[receiver.id]
            if receiver.pattern is None:
                del self._listed[receiver.id]
                receiver.feed.source.direct -= 1
            if receiver.durable is not None:
                self.durables.let_go(receiver, receiver.durable)
            if not receiver.feed.receivers:
                self.following.mark_unused(receiver.feed)
            receiver.caller.on_gone(receiver)

    def eased(self, feed: Feed) -> None:
        self.holding.ease(feed)
