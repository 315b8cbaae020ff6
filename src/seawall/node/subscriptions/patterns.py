"""Pattern subscriptions. Each gets an ordinary receiver on a matching topic for as long as that topic is busy.

The receiver is made just before the topic's feed takes a record, so a new topic's first message is caught.
"""

# mypyc: compile

from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any, Final, final

from seawall.base import glob
from seawall.base.glob_index import GlobIndex
from seawall.base.names import SYSTEM_PREFIX, readable, shown
from seawall.engine import contract as ops
from seawall.errors import Error, Invalid
from seawall.events import Policy, ReceiverInfo
from seawall.feeds.hub import Hub
from seawall.node.calls import call
from seawall.node.subscriptions.following import Followed
from seawall.node.subscriptions.rules import RequestedOptions
from seawall.node.subscriptions.subscription import Caller, Subscription

MAX_PATTERNS = 10_000
MAX_TOPICS = 200_000
QUIET_FOR_US = 1_000_000
_LEAST_PER_TICK: Final = 1000  # how many busy topics a tick looks at, or an eighth of them if that is more
_RETIRED_AT_ONCE: Final = 250  # how many receivers `make_room` looks at


@final
class PatternSubscription:
    """One connection's subscription to one pattern, with its receivers on the topics that are busy."""

    def __init__(
        self,
        pattern: bytes,
        caller: Caller,
        requested: RequestedOptions,
        policy: Policy,
        attach: Callable[[Followed], Subscription],
    ) -> None:
        """`attach` creates its receiver on a topic."""
        self.pattern, self.caller, self.attach = pattern, caller, attach
        self.id = 0
        self.receivers: dict[Followed, Subscription] = {}
        self._requested, self._policy = requested, policy
        self._delivered = self._conflated = self._lost = 0  # the counts of its retired receivers

    def retire(self, feed: Followed) -> None:
        """Closes its receiver on a topic, and keeps the counts."""
        receiver = self.receivers.pop(feed)
        self._delivered += receiver.delivered
        self._conflated += receiver.conflated
        self._lost += receiver.lost
        self._policy = receiver.options.policy
        receiver.close("")

    def info(self, node: str, now: int) -> ReceiverInfo:
        """Its row in the list of receivers: counts summed over its topics, and the state and policy of the worst."""
        busy = self.receivers.values()
        worst = max(busy, key=lambda each: (each.state == "slow", each.lag_events), default=None)
        slow = worst if worst and worst.state == "slow" else None
        delivered = self._delivered + sum(each.delivered for each in busy)
        conflated = self._conflated + sum(each.conflated for each in busy)
        lost = self._lost + sum(each.lost for each in busy)
        lag_events = sum(each.lag_events for each in busy)
        return ReceiverInfo(
            id=self.id,
            node=node,
            name=readable(self._requested.name),
            role=readable(self._requested.role),
            address=self.caller.address,
            kind="topic",
            feed=readable(self.pattern),
            durable=None,
            policy=worst.options.policy if worst else self._policy,
            state="slow" if slow else "live",
            reason=f"on {shown(slow.log[1])}, {slow.reason}" if slow else "",
            offered=delivered + conflated + lost + lag_events,
            delivered=delivered,
            conflated=conflated,
            lost=lost,
            lag_events=lag_events,
            lag_bytes=sum(each.lag_bytes for each in busy),
            lag_seconds=round(max((each.lag_seconds(now) for each in busy), default=0.0), 3),
            send_seconds=round(worst.send_seconds, 3) if worst else 0.0,
        )


@final
class _Busy:
    """A topic on which pattern subscriptions have receivers."""

    def __init__(self, since: int) -> None:
        self.attached: dict[PatternSubscription, None] = {}
        self.version = -1
        """The version of the subscriptions for which `attached` is exactly those that match."""
        self.since, self.heard = since, False
        """`heard` is whether it has had a message after the stamp `since`."""

    def retire(self, subscription: PatternSubscription, feed: Followed) -> None:
        del self.attached[subscription]
        self.version = -1
        subscription.retire(feed)


@final
class Patterns:
    """All of a node's pattern subscriptions."""

    def __init__(self, engine: ops.Engine, hub: Hub) -> None:
        self.by_pattern: dict[bytes, dict[PatternSubscription, None]] = {}
        self._index = GlobIndex()
        self._engine, self._hub = engine, hub
        self._busy: dict[Followed, _Busy] = {}  # in the order of their `since`
        self._version = 0  # rises whenever the subscriptions change
        self._coming: Counter[bytes] = Counter()  # the patterns that `prepare` is waiting for
        self._maybe_unused: set[bytes] = set()  # the engine follows these, though nobody may have them any more

    def check(self, patterns: list[bytes]) -> None:
        """Raises `Invalid` if one is too long, or if the node has no room for them all."""
        new = {pattern for pattern in (*self._coming, *patterns) if pattern not in self.by_pattern}
        if len(self.by_pattern) + len(new) > MAX_PATTERNS:
            raise Invalid(f"a node may have {MAX_PATTERNS:,} patterns")
        for pattern in patterns:
            glob.check(pattern)

    async def prepare(self, patterns: list[bytes]) -> None:
        """Has the engine follow these patterns too. Call `add` before the next `await`, or a tick may drop them."""
        self.check(patterns)
        self._coming.update(patterns)
        try:
            await call(self._engine.write, ops.FollowPatterns(patterns))
        finally:
            self._coming -= Counter(patterns)
            self._maybe_unused.update(patterns)

    def add(self, subscription: PatternSubscription) -> None:
        self._version += 1
        self._index.add(subscription.pattern)
        self.by_pattern.setdefault(subscription.pattern, {})[subscription] = None

    def remove(self, subscription: PatternSubscription) -> None:
        """Stops attaching receivers to it. Then call `close_receivers` until it has none."""
        self._version += 1
        subscriptions = self.by_pattern[subscription.pattern]
        del subscriptions[subscription]
        if not subscriptions:
            del self.by_pattern[subscription.pattern]
            self._index.discard(subscription.pattern)
            self._maybe_unused.add(subscription.pattern)

    def close_receivers(self, subscription: PatternSubscription, reason: str, limit: int) -> int:
        """Closes up to `limit` of the subscription's receivers, and returns how many it closed."""
        count = min(limit, len(subscription.receivers))
        for _ in range(count):
            feed, receiver = subscription.receivers.popitem()
            del self._busy[feed].attached[subscription]
            receiver.close("" if receiver.at_rest() else reason)
        return count

    def matching(self, topic: bytes) -> list[PatternSubscription]:
        """The subscriptions that match `topic`. A system topic matches only a pattern that starts with its prefix."""
        patterns = self._index.matching(topic)
        if patterns and topic.startswith(SYSTEM_PREFIX):
            patterns = [pattern for pattern in patterns if pattern.startswith(SYSTEM_PREFIX)]
        return [subscription for pattern in patterns for subscription in self.by_pattern[pattern]]

    def cut_off(self, topic: bytes | None, reason: str) -> None:
        """Disconnects the subscriptions that may have missed messages of `topic`. With `None`, that is all of them."""
        everyone = [each for subscriptions in self.by_pattern.values() for each in subscriptions]
        for subscription in everyone if topic is None else self.matching(topic):
            subscription.caller.link.cut_off(reason)

    def audience(self, topic: bytes, feed: Followed | None) -> int:
        """How many subscriptions match a topic."""
        busy = None if feed is None else self._busy.get(feed)
        return len(busy.attached) if busy and busy.version == self._version else len(self.matching(topic))

    def keep_busy(self, feed: Followed) -> bool:
        """Notes a message on the topic. Returns whether each subscription that matches it already has a receiver."""
        busy = self._busy.get(feed)
        if busy is None:
            return False
        busy.heard = True
        return busy.version == self._version

    def make_room(self, subscriptions: list[PatternSubscription]) -> None:
        """For any that has `MAX_TOPICS` receivers, closes those of its oldest that have been sent everything."""
        for subscription in subscriptions:
            if len(subscription.receivers) >= MAX_TOPICS:
                for feed, receiver in list(islice(subscription.receivers.items(), _RETIRED_AT_ONCE)):
                    if receiver.state == "live" and not receiver.unsent:
                        busy = self._busy[feed]
                        busy.retire(subscription, feed)
                        if not busy.attached:
                            del self._busy[feed]

    def attach(self, feed: Followed, subscriptions: list[PatternSubscription]) -> None:
        """Marks the topic as busy, and gives a receiver on it to each of the matching subscriptions that has none."""
        busy = self._busy.get(feed)
        if busy is None:
            busy = self._busy[feed] = _Busy(self._hub.now())
        attached = 0
        for subscription in subscriptions:
            if subscription not in busy.attached:
                if len(subscription.receivers) >= MAX_TOPICS:
                    subscription.caller.link.cut_off(f"its pattern is behind on {MAX_TOPICS:,} topics")
                    continue
                subscription.receivers[feed] = subscription.attach(feed)
                busy.attached[subscription] = None
            attached += 1
        if attached == len(subscriptions) == len(busy.attached):
            busy.version = self._version

    def tick(self) -> None:
        self._drop_unused()
        self._retire_quiet()

    def _drop_unused(self) -> None:
        unused = [each for each in self._maybe_unused if each not in self.by_pattern and each not in self._coming]
        self._maybe_unused.clear()
        if unused:
            self._engine.write([ops.FollowPatterns((), unused)], partial(self._dropped, unused))

    def _dropped(self, patterns: list[bytes], results: list[Any]) -> None:
        if isinstance(results[0], Error):
            self._maybe_unused.update(patterns)  # the next tick tries again

    def _retire_quiet(self) -> None:
        """Closes the receivers that are at rest on topics with no message for one to two times `QUIET_FOR_US`."""
        now = self._hub.now()
        due: list[Followed] = []
        for feed, busy in self._busy.items():
            if now - busy.since < QUIET_FOR_US or len(due) >= max(_LEAST_PER_TICK, len(self._busy) // 8):
                break
            due.append(feed)
        for feed in due:
            busy = self._busy.pop(feed)
            if not busy.heard:
                for subscription in [each for each in busy.attached if each.receivers[feed].at_rest()]:
                    busy.retire(subscription, feed)
            if busy.attached:
                busy.since, busy.heard = now, False
                self._busy[feed] = busy
