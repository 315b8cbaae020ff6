"""Pattern subscriptions. Each gets an ordinary receiver on a matching topic for as long as that topic is busy.

The receiver is made just before the topic's feed takes a record, so a new topic's first message is caught.
"""

from collections.abc import Callable

from seawall.engine import contract as ops
from seawall.feeds.hub import Hub
from seawall.node.calls import ignore
from seawall.node.following import Followed
from seawall.node.subscription import Caller, Subscription
from seawall.wire import glob
from seawall.wire.names import SYSTEM_PREFIX

MAX_TOPICS = 200_000
QUIET_FOR = 1_000_000


class PatternSubscription:
    __slots__ = ("attach", "caller", "pattern", "receivers")

    def __init__(self, pattern: bytes, caller: Caller, attach: Callable[[Followed], Subscription]) -> None:
        self.pattern, self.caller, self.attach = pattern, caller, attach
        self.receivers: dict[Followed, Subscription] = {}


class Patterns:
    def __init__(self, engine: ops.Engine, hub: Hub) -> None:
        self.by_pattern: dict[bytes, tuple[glob.Matcher, dict[PatternSubscription, None]]] = {}
        self._engine, self._hub = engine, hub
        self._busy: dict[Followed, tuple[int, dict[PatternSubscription, None]]] = {}  # the longest quiet first

    def add(self, subscription: PatternSubscription) -> None:
        """The engine must then be told, by `follow`."""
        pattern = subscription.pattern
        if pattern not in self.by_pattern:
            self.by_pattern[pattern] = glob.matcher(pattern), {}
        self.by_pattern[pattern][1][subscription] = None

    def follow(self) -> ops.FollowPatterns:
        return ops.FollowPatterns(list(self.by_pattern))

    def remove(self, subscription: PatternSubscription, reason: str) -> None:
        _, subscriptions = self.by_pattern[subscription.pattern]
        del subscriptions[subscription]
        for feed, receiver in subscription.receivers.items():
            del self._busy[feed][1][subscription]
            receiver.close("" if receiver.at_rest() else reason)
        subscription.receivers.clear()
        if not subscriptions:
            del self.by_pattern[subscription.pattern]
            if not self.by_pattern:
                self._engine.write([self.follow()], ignore)

    def matching(self, topic: bytes) -> list[PatternSubscription]:
        """The node's own topics match only a pattern that spells out their prefix."""
        system = topic.startswith(SYSTEM_PREFIX)
        return [
            subscription
            for pattern, (matches, subscriptions) in self.by_pattern.items()
            if matches(topic) and (not system or pattern.startswith(SYSTEM_PREFIX))
            for subscription in subscriptions
        ]

    def attach(self, feed: Followed, subscriptions: list[PatternSubscription]) -> None:
        _, attached = self._busy.pop(feed, (0, {}))
        self._busy[feed] = self._hub.now(), attached
        for subscription in subscriptions:
            if subscription in attached:
                continue
            if len(subscription.receivers) >= MAX_TOPICS:
                subscription.caller.link.cut_off(f"its pattern is behind on {MAX_TOPICS:,} topics")
            else:
                attached[subscription] = None
                subscription.receivers[feed] = subscription.attach(feed)

    def tick(self) -> None:
        now, quiet = self._hub.now(), []
        for feed, (since, _) in self._busy.items():
            if now - since < QUIET_FOR:
                break
            quiet.append(feed)
        for feed in quiet:
            _, attached = self._busy.pop(feed)
            for subscription in [each for each in attached if each.receivers[feed].at_rest()]:
                del attached[subscription]
                subscription.receivers.pop(feed).close("")
            if attached:
                self._busy[feed] = now, attached
