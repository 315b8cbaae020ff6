"""A Redis connection's subscriptions. A channel is a topic, and each subscription is an ordinary receiver."""

import asyncio
from collections.abc import AsyncIterator, Callable
from functools import lru_cache, partial

from seawall.engine import contract as ops
from seawall.node.node import Start
from seawall.node.subscriptions.following import Followed
from seawall.node.subscriptions.patterns import PatternSubscription
from seawall.node.subscriptions.rules import RequestedOptions
from seawall.node.subscriptions.subscription import Caller, Subscription
from seawall.server.redis.pipeline import Pipeline
from seawall.wire import resp
from seawall.wire.resp.framing import RedisFraming

NAMES_PER_TURN = 250
"""How many channels or patterns one connection subscribes to, or leaves, before it lets other connections run."""

_framing = lru_cache(256)(RedisFraming)  # shared by a topic's subscribers, so that it stays in the CPU's cache


class Subscriber:
    """One connection's channels and patterns. Its length is their number, as Redis reports it in confirmations."""

    def __init__(self, pipeline: Pipeline, version: int, requested: Callable[[], RequestedOptions]) -> None:
        self.channels: dict[bytes, Subscription] = {}
        self.patterns: dict[bytes, PatternSubscription] = {}
        self._ending: list[PatternSubscription] = []  # dropped, but their receivers are not all closed yet
        self._pipeline, self._node, self._version, self._requested = pipeline, pipeline.node, version, requested
        self._caller = Caller(pipeline.connection.open_link(self._node.hub, ordered=True), pipeline.connection.address)

    def __len__(self) -> int:
        return len(self.channels) + len(self.patterns)

    def catch_up(self) -> None:
        """Sends the messages that are ready, so that they come before the reply to a command that followed them."""
        self._caller.link.send_now()

    async def subscribe(self, topics: list[bytes]) -> None:
        self._node.check_room(len(topics))
        async for some in self._in_turns(topics):
            self._node.check_room(len(some))
            feeds = await self._node.following.open([(ops.TOPICS, topic) for topic in some])
            if self._pipeline.connection.open:
                for topic, feed in zip(some, feeds, strict=True):
                    if topic not in self.channels:
                        self.channels[topic] = self._attach(None, feed)
                    self._confirm(b"subscribe", topic)

    async def psubscribe(self, patterns: list[bytes]) -> None:
        self._node.patterns.check(patterns)
        async for some in self._in_turns(patterns):
            await self._node.patterns.prepare(some)
            for pattern in some:
                if pattern not in self.patterns and self._pipeline.connection.open:
                    requested, attach = self._requested(), partial(self._attach, pattern)
                    policy = self._node.rules.options("topic", pattern, requested).policy
                    self.patterns[pattern] = PatternSubscription(pattern, self._caller, requested, policy, attach)
                    self._node.add_pattern(self.patterns[pattern])
                self._confirm(b"psubscribe", pattern)

    async def unsubscribe(self, topics: list[bytes]) -> None:
        await self._leave(b"unsubscribe", topics or list(self.channels), self._drop_channel)

    async def punsubscribe(self, patterns: list[bytes]) -> None:
        await self._leave(b"punsubscribe", patterns or list(self.patterns), self._drop_pattern)

    def use(self, version: int) -> None:
        self._version = version
        by_pattern = [receiver for each in self.patterns.values() for receiver in each.receivers.values()]
        for receiver in (*self.channels.values(), *by_pattern):
            receiver.framing = _framing(version, receiver.log[1], receiver.pattern)

    def close(self, reason: str) -> None:
        """Ends the subscriptions of a connection that has closed. If there are many, it takes several loop turns."""
        self._drop_some(reason)
        if self or self._ending:
            self._caller.link.block()  # so that nothing more counts as delivered to them
            self._pipeline.port.tidy_up(self.drop_all(reason))

    async def drop_all(self, reason: str) -> None:
        while self or self._ending:
            await asyncio.sleep(0)
            self._drop_some(reason)

    def _drop_some(self, reason: str) -> None:
        """Ends up to `NAMES_PER_TURN` receivers.

        The newest go first, because finding a dictionary's first entry gets slower with each one deleted from its
        front.
        """
        left = self._close_ending(reason, NAMES_PER_TURN)
        while left > 0 and self:
            if self.patterns:
                self._end(self.patterns.popitem()[1])
            else:
                self.channels.popitem()[1].close(reason)
            left = self._close_ending(reason, left - 1)

    def _close_ending(self, reason: str, limit: int) -> int:
        """Closes up to `limit` receivers of the patterns that were dropped. Returns what is left of the limit."""
        while self._ending and limit > 0:
            limit -= self._node.patterns.close_receivers(self._ending[-1], reason, limit)
            if not self._ending[-1].receivers:
                self._ending.pop()
        return limit

    async def _in_turns(self, names: list[bytes]) -> AsyncIterator[list[bytes]]:
        """Yields the names a few at a time. Each group's confirmations are sent before any of its messages can be."""
        for start in range(0, len(names), NAMES_PER_TURN):
            if start:
                await self._pipeline.flush()
            if not self._pipeline.connection.open:
                return
            yield names[start : start + NAMES_PER_TURN]

    def _attach(self, pattern: bytes | None, feed: Followed) -> Subscription:
        topic, requested = feed.source.log[1], self._requested()
        start = Start(feed, self._node.rules.options("topic", topic, requested))
        framing = _framing(self._version, topic, pattern)
        return self._node.attach(start, self._caller, requested, framing, pattern=pattern)

    async def _leave(self, kind: bytes, names: list[bytes], drop: Callable[[bytes, str], None]) -> None:
        reason = "it unsubscribed"
        async for some in self._in_turns(names):
            for name in some:
                drop(name, reason)
                while self._ending and not self._close_ending(reason, NAMES_PER_TURN):
                    await asyncio.sleep(0)
                self._confirm(kind, name)
        if not names:
            self._confirm(kind, None)

    def _drop_channel(self, topic: bytes, reason: str) -> None:
        if subscription := self.channels.pop(topic, None):
            subscription.close(reason)

    def _drop_pattern(self, pattern: bytes, reason: str) -> None:
        if subscription := self.patterns.pop(pattern, None):
            self._end(subscription)

    def _end(self, subscription: PatternSubscription) -> None:
        self._node.remove_pattern(subscription)
        self._ending.append(subscription)

    def _confirm(self, kind: bytes, name: bytes | None) -> None:
        self._pipeline.say(resp.push(kind, name, len(self), version=self._version))
