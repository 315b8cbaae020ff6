"""The Redis pub/sub commands. A channel is a topic."""

import asyncio
from itertools import compress
from operator import ne

from seawall.base import glob
from seawall.base.names import SYSTEM_PREFIX
from seawall.engine import contract as ops
from seawall.server.gateway import Plan
from seawall.server.redis.client import RedisClient
from seawall.server.redis.spec import Table, Trait
from seawall.server.resp import replies
from seawall.server.resp.arguments import Refusal, text
from seawall.server.resp.replies import Reply
from seawall.wire import resp
from seawall.wire.resp.parser import Command

TABLE = Table()

LISTED_PER_TURN = 5000
"""How many feeds PUBSUB CHANNELS looks through before it lets other connections run."""

_SUBSCRIBING = Trait.ALONE | Trait.WHILE_SUBSCRIBED | Trait.NOT_IN_MULTI


def _publish_run(client: RedisClient, topics: list[bytes], messages: list[bytes]) -> list[Plan[Reply]]:
    """One plan for each stretch of messages to the same topic."""
    plans, start = [], 0
    for end in compress(range(1, len(topics)), map(ne, topics, topics[1:])):
        plans.append(_publish(client, topics[start], messages[start:end]))
        start = end
    return [*plans, _publish(client, topics[start], messages[start:])]


def _publish(client: RedisClient, topic: bytes, messages: list[bytes]) -> Plan[Reply]:
    count, audience = len(messages), client.node.audience
    if topic.startswith(SYSTEM_PREFIX):
        return Plan([], lambda: resp.error(f"ERR only the node publishes to {text(topic)}") * count)
    return Plan([ops.Publish(topic, messages)], lambda _: b":%d\r\n" % audience(topic) * count, count)


@TABLE.command("publish", 3, run=_publish_run)
def publish(client: RedisClient, command: Command) -> Plan[Reply]:
    return _publish(client, command[1], command[2:])


@TABLE.command("subscribe", -2, _SUBSCRIBING)
def subscribe(client: RedisClient, command: Command) -> None:
    for topic in command[1:]:
        client.rights.require("read", topic)
    client.wait_for(client.subscriber().subscribe(command[1:]))


@TABLE.command("psubscribe", -2, _SUBSCRIBING)
def psubscribe(client: RedisClient, command: Command) -> None:
    for pattern in command[1:]:
        client.rights.require_all("read", pattern)
    client.wait_for(client.subscriber().psubscribe(command[1:]))


@TABLE.command("unsubscribe", -1, _SUBSCRIBING)
def unsubscribe(client: RedisClient, command: Command) -> None:
    client.wait_for(client.subscriber().unsubscribe(command[1:]))


@TABLE.command("punsubscribe", -1, _SUBSCRIBING)
def punsubscribe(client: RedisClient, command: Command) -> None:
    client.wait_for(client.subscriber().punsubscribe(command[1:]))


@TABLE.command("pubsub|channels", -2, Trait.ALONE)
def channels(client: RedisClient, command: Command) -> Plan[Reply] | None:
    if len(command) > 3:
        raise Refusal(f"ERR unknown subcommand or wrong number of arguments for '{text(command[1])}'. Try PUBSUB HELP.")
    matches = glob.matcher(command[2] if len(command) > 2 else b"*")
    feeds = client.node.following.feeds
    if client.may_wait:
        client.wait_for(_list_channels(client, list(feeds), matches))
        return None
    # In a transaction the list is made only when the client is ready to read it, so that many cannot pile up.
    return Plan([], lambda: replies.array(_heard(client, list(feeds), matches), b""))


async def _list_channels(client: RedisClient, logs: list[ops.LogId], matches: glob.Matcher) -> None:
    count, frames = 0, []
    for start in range(0, len(logs), LISTED_PER_TURN):
        names = _heard(client, logs[start : start + LISTED_PER_TURN], matches)
        count += len(names)
        frames.append(b"".join(map(resp.bulk, names)))
        await asyncio.sleep(0)
    for frame in (b"*%d\r\n" % count, *frames):
        client.say(frame)


def _heard(client: RedisClient, logs: list[ops.LogId], matches: glob.Matcher) -> list[bytes]:
    """The topics among `logs` that match, have a subscriber by name, and may be read by the client."""
    feeds = client.node.following.feeds
    topics = [log[1] for log in logs if log[0] == ops.TOPICS and (feed := feeds.get(log)) and feed.source.direct]
    return [topic for topic in topics if matches(topic) and client.rights.has("read", topic)]


@TABLE.command("pubsub|numsub", -2)
def numsub(client: RedisClient, command: Command) -> None:
    counts: list[bytes | int] = []
    for topic in command[2:]:
        client.rights.require("read", topic)
        feed = client.node.following.feeds.get((ops.TOPICS, topic))
        counts += topic, feed.source.direct if feed else 0
    client.say(resp.encode(counts))


@TABLE.command("pubsub|numpat", 2)
def numpat(client: RedisClient, command: Command) -> None:
    client.rights.require_all("read")
    client.say(resp.integer(len(client.node.patterns.by_pattern)))
