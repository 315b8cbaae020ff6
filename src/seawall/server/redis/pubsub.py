"""Redis's pub/sub commands. A channel is a topic, and each subscription is an ordinary receiver."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from functools import lru_cache, partial
from itertools import compress
from operator import ne
from typing import TYPE_CHECKING

from seawall.base import glob
from seawall.base.names import SYSTEM_PREFIX
from seawall.engine import contract as ops
from seawall.node.node import Start
from seawall.node.subscriptions.following import Followed
from seawall.node.subscriptions.patterns import PatternSubscription
from seawall.node.subscriptions.rules import RequestedOptions
from seawall.node.subscriptions.subscription import Caller, Subscription
from seawall.server.resp import replies
from seawall.server.resp.arguments import Refusal, text
from seawall.wire import resp
from seawall.wire.resp.framing import RedisFraming
from seawall.wire.resp.parser import Command

if TYPE_CHECKING:
    from seawall.server.redis.session import RedisSession

NAMES_PER_TURN = 250
"""How many channels or patterns one connection subscribes to, or leaves, before the others have a turn."""
LISTED_PER_TURN = 5000

_framing = lru_cache(256)(RedisFraming)  # a topic's subscribers share one, which then stays in the processor's cache


class Subscriber:
    """One connection's channels and patterns."""

    def __init__(self, session: RedisSession) -> None:
        self.channels: dict[bytes, Subscription] = {}
        self.patterns: dict[bytes, PatternSubscription] = {}
        self._ending: list[PatternSubscription] = []  # dropped, but their receivers are not all closed yet
        self._session, self._node = session, session.node
        self._caller = Caller(session.connection.open_link(ordered=True), session.connection.address)

    def __len__(self) -> int:
        return len(self.channels) + len(self.patterns)

    def catch_up(self) -> None:
        """Sends what is ready, so that messages come before the reply to a command that followed them."""
        self._caller.link.send_now()

    async def subscribe(self, topics: list[bytes]) -> None:
        self._node.check_room(len(topics))
        async for some in self._in_turns(topics):
            self._node.check_room(len(some))
            feeds = await self._node.following.open([(ops.TOPICS, topic) for topic in some])
            if self._session.connection.open:
                for topic, feed in zip(some, feeds, strict=True):
                    if topic not in self.channels:
                        self.channels[topic] = self._attach(None, feed)
                    self._confirm(b"subscribe", topic)

    async def psubscribe(self, patterns: list[bytes]) -> None:
        self._node.patterns.check(patterns)
        async for some in self._in_turns(patterns):
            await self._node.patterns.prepare(some)
            for pattern in some:
                if pattern not in self.patterns and self._session.connection.open:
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
        for receiver in self._receivers():
            receiver.framing = _framing(version, receiver.log[1], receiver.pattern)

    def close(self, reason: str) -> None:
        """The connection has ended. If it has many subscriptions, the rest are ended over the next turns."""
        self._drop_some(reason)
        if self or self._ending:
            self._caller.link.block()  # so that nothing more counts as delivered to them
            self._session.port.tidy_up(self.drop_all(reason))

    async def drop_all(self, reason: str) -> None:
        while self or self._ending:
            await asyncio.sleep(0)
            self._drop_some(reason)

    def _drop_some(self, reason: str) -> None:
        """The newest first, since finding a dictionary's first entry takes longer with each that was deleted."""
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
        """The names, a few at a time. The confirmations of each lot are sent before its messages can be."""
        for start in range(0, len(names), NAMES_PER_TURN):
            if start:
                await self._session.flush()
            if not self._session.connection.open:
                return
            yield names[start : start + NAMES_PER_TURN]

    def _receivers(self) -> list[Subscription]:
        by_pattern = [receiver for each in self.patterns.values() for receiver in each.receivers.values()]
        return [*self.channels.values(), *by_pattern]

    def _requested(self) -> RequestedOptions:
        return self._session.rights.requested(RequestedOptions(name=self._session.name.decode(), role="redis"))

    def _attach(self, pattern: bytes | None, feed: Followed) -> Subscription:
        topic, requested = feed.source.log[1], self._requested()
        start = Start(feed, self._node.rules.options("topic", topic, requested))
        framing = _framing(self._session.version, topic, pattern)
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
        self._session.say(resp.push(kind, name, len(self), version=self._session.version))


def publish_run(session: RedisSession, topics: Sequence[bytes], messages: Sequence[bytes]) -> bool:
    start = 0
    for end in compress(range(1, len(topics)), map(ne, topics, topics[1:])):
        _publish(session, topics[start], messages[start:end])
        start = end
    _publish(session, topics[start], messages[start:])
    return True


def _publish(session: RedisSession, topic: bytes, messages: Sequence[bytes]) -> None:
    count, audience = len(messages), session.node.audience
    if topic.startswith(SYSTEM_PREFIX):
        session.say(resp.error(f"ERR only the node publishes to {text(topic)}") * count)
    else:
        session.write(ops.Publish(topic, messages), lambda _: b":%d\r\n" % audience(topic) * count, count)


def publish(session: RedisSession, command: Command) -> None:
    _publish(session, command[1], command[2:])


def subscribe(session: RedisSession, command: Command) -> None:
    for topic in command[1:]:
        session.rights.require("read", topic)
    session.wait_for(session.subscriber().subscribe(command[1:]))


def psubscribe(session: RedisSession, command: Command) -> None:
    for pattern in command[1:]:
        session.rights.require_all("read", pattern)
    session.wait_for(session.subscriber().psubscribe(command[1:]))


def unsubscribe(session: RedisSession, command: Command) -> None:
    session.wait_for(session.subscriber().unsubscribe(command[1:]))


def punsubscribe(session: RedisSession, command: Command) -> None:
    session.wait_for(session.subscriber().punsubscribe(command[1:]))


def channels(session: RedisSession, command: Command) -> None:
    if len(command) > 3:
        raise Refusal(f"ERR unknown subcommand or wrong number of arguments for '{text(command[1])}'. Try PUBSUB HELP.")
    matches = glob.matcher(command[2] if len(command) > 2 else b"*")
    feeds = session.node.following.feeds
    if session.may_wait:
        session.wait_for(_list_channels(session, list(feeds), matches))
    else:  # in a transaction, whose replies are made only as its client reads them
        session.read_all([], lambda: replies.array(_heard(session, list(feeds), matches), b""))


async def _list_channels(session: RedisSession, logs: list[ops.LogId], matches: glob.Matcher) -> None:
    count, frames = 0, []
    for start in range(0, len(logs), LISTED_PER_TURN):
        names = _heard(session, logs[start : start + LISTED_PER_TURN], matches)
        count += len(names)
        frames.append(b"".join(map(resp.bulk, names)))
        await asyncio.sleep(0)
    for frame in (b"*%d\r\n" % count, *frames):
        session.say(frame)


def _heard(session: RedisSession, logs: list[ops.LogId], matches: glob.Matcher) -> list[bytes]:
    """The matching topics among these logs that somebody subscribes to by name, and that the client may read."""
    feeds = session.node.following.feeds
    topics = [log[1] for log in logs if log[0] == ops.TOPICS and (feed := feeds.get(log)) and feed.source.direct]
    return [topic for topic in topics if matches(topic) and session.rights.has("read", topic)]


def numsub(session: RedisSession, command: Command) -> None:
    counts: list[bytes | int] = []
    for topic in command[2:]:
        session.rights.require("read", topic)
        feed = session.node.following.feeds.get((ops.TOPICS, topic))
        counts += topic, feed.source.direct if feed else 0
    session.say(resp.encode(counts))


def numpat(session: RedisSession, command: Command) -> None:
    session.rights.require_all("read")
    session.say(resp.integer(len(session.node.patterns.by_pattern)))
