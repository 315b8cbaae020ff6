"""Nodes on a Valkey Cluster of three shards, each with two replicas and an AOF."""

import asyncio
import contextlib
import itertools
import random
import statistics
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence

import redis.asyncio
import uvloop
from msgspec.json import decode, encode

import seawall
from bench import cluster, generator
from bench.payloads import quote
from bench.resp import Connection, chunks
from bench.scenario import Figures, Scenario, Target, figure, ratio
from bench.scenarios.fanout import pubsub
from bench.servers import Server, running

TASKS = 64
KEYS = 10_000
SECONDS = 3.0
MESSAGES, RATE = 600, 200
RECEIVERS = 10_000
TOPICS = {"readers": 1000, "topics": 10_000, "groups": 500}
TOPICS_100K = {"readers": 100, "topics": 100_000, "groups": 100}


@contextlib.contextmanager
def fabric(nodes: int) -> Iterator[tuple[cluster.Cluster, list[Server]]]:
    with cluster.running() as valkey, contextlib.ExitStack() as stack:
        yield valkey, [stack.enter_context(running("seawall", flags=["--engine", valkey.url])) for _ in range(nodes)]


def cpu_seconds(servers: Sequence[Server]) -> float:
    return sum(server.cpu_seconds() for server in servers)


def fanout(nodes: int, readers: int = 1000) -> Figures:
    """The receivers are on the first node, and the publisher on the last."""
    with fabric(nodes) as (_, servers):
        found = generator.run(servers[0], "resp", readers=readers, publisher_port=servers[-1].port)
        found["peak MB"] = servers[0].peak_mb()
    return {name: found[name] for name in ("deliveries/s", "p99 ms", "peak MB", "missing", "misordered")}


def topics(nodes: int, **load: int) -> Figures:
    """As `fanout`, with the CPU that each message takes. That includes the work of subscribing."""
    with fabric(nodes) as (valkey, servers):
        groups = {"nodes": servers, "primaries": valkey.primaries, "replicas": valkey.replicas}
        before, empty_mb = {name: cpu_seconds(group) for name, group in groups.items()}, servers[0].peak_mb()
        found = generator.run(servers[0], "resp", publisher_port=servers[-1].port, **load)
        costs = {
            f"{name} µs/message": (cpu_seconds(groups[name]) - before[name]) / found["sent"] * 1e6 for name in groups
        }
        costs["node B/topic"] = (servers[0].peak_mb() - empty_mb) * 2**20 / load["topics"]
    return {name: found[name] for name in ("deliveries/s", "subscribe s", "missing", "misordered")} | costs


async def rate(call: Callable[[str], Awaitable[object]], groups: dict[str, Sequence[Server]]) -> tuple[float, Figures]:
    """Calls a second, and the microseconds of CPU that each took in each group of servers."""
    keys = itertools.cycle([f"k{n}" for n in random.Random(1).sample(range(KEYS), KEYS)])

    async def repeat() -> int:
        count = 0
        while time.monotonic() < start + SECONDS:
            await call(next(keys))
            count += 1
        return count

    before, start = {name: cpu_seconds(servers) for name, servers in groups.items()}, time.monotonic()
    count = sum(await asyncio.gather(*(repeat() for _ in range(TASKS))))
    elapsed = time.monotonic() - start
    return count / elapsed, {name: (cpu_seconds(groups[name]) - before[name]) / count * 1e6 for name in groups}


def calls(through_seawall: bool) -> Figures:
    async def run(valkey: cluster.Cluster, nodes: list[Server]) -> Figures:
        value, wrong = quote(1), 0
        async with seawall.connect(nodes[0].url) if nodes else redis.asyncio.RedisCluster(*valkey.seed) as client:
            quotes = client.map("quotes") if nodes else None

            async def set(key: str) -> None:
                await (quotes.set(key, value) if quotes else client.set(f"quotes:{key}", encode(value)))

            async def get(key: str) -> None:
                nonlocal wrong
                found = await quotes.get(key) if quotes else decode(await client.get(f"quotes:{key}"))
                wrong += found != value

            for start in range(0, KEYS, TASKS):
                await asyncio.gather(*(set(f"k{n}") for n in range(start, start + TASKS)))
            groups = {"node": nodes, "primaries": valkey.primaries, "replicas": valkey.replicas}
            (sets, costs), (gets, _) = await rate(set, groups), await rate(get, groups)
        return {"sets/s": sets, "gets/s": gets, **{f"{name} µs/set": costs[name] for name in costs}, "wrong": wrong}

    with fabric(int(through_seawall)) as (valkey, nodes):
        return uvloop.run(run(valkey, nodes))


def latency(through_seawall: bool) -> Figures:
    async def run(publish: Callable[[float], Awaitable[object]], receive: Callable[[], Awaitable[float]]) -> Figures:
        async def send() -> None:
            for _ in range(MESSAGES):
                await asyncio.sleep(1 / RATE)
                await publish(time.monotonic())

        sending, waits = asyncio.create_task(send()), []
        for _ in range(MESSAGES):
            sent = await receive()
            waits.append(1000 * (time.monotonic() - sent))
        await sending
        return {"median ms": statistics.median(waits), "p99 ms": statistics.quantiles(waits, n=100)[-1]}

    async def across_nodes(first: Server, second: Server) -> Figures:
        async with seawall.connect(first.url) as a, seawall.connect(second.url) as b, b.topic("t").subscribe() as feed:

            async def receive() -> float:
                return (await feed.next(10)).value

            return await run(a.topic("t").publish, receive)

    async def plain(host: str, port: int) -> Figures:
        async with redis.asyncio.Redis(host=host, port=port) as client, client.pubsub() as subscriber:
            await subscriber.subscribe("t")
            await subscriber.get_message(timeout=10)

            async def receive() -> float:
                return float((await subscriber.get_message(timeout=10))["data"])

            return await run(lambda now: client.publish("t", now), receive)

    with fabric(2 * through_seawall) as (valkey, nodes):
        return uvloop.run(across_nodes(*nodes) if nodes else plain(*valkey.seed))


def costs() -> Figures:
    def cpu_share(servers: Sequence[Server]) -> float:
        before = cpu_seconds(servers)
        time.sleep(SECONDS)
        return 100 * (cpu_seconds(servers) - before) / SECONDS

    async def subscribe(node: Server) -> float:
        before = node.peak_mb()
        async with contextlib.AsyncExitStack() as stack:
            for _ in range(RECEIVERS):
                client = await stack.enter_async_context(seawall.connect(node.url, dead_after=60))
                await client.topic("t").subscribe()
            return (node.peak_mb() - before) * 1024 / RECEIVERS

    with cluster.running() as valkey:
        alone = cpu_share(valkey.primaries)
        with running("seawall", flags=["--engine", valkey.url]) as node, Connection(node.port) as connection:
            found = {"idle node's % of a core": cpu_share([node])}
            found["and of the primaries'"] = cpu_share(valkey.primaries) - alone
            found["node KB/receiver"] = uvloop.run(subscribe(node))
            before, value = valkey.used_memory(), encode(quote(1))
            connection.pipeline(chunks(("SET", f"quotes:{n}", value) for n in range(200_000)))
            return found | {"Valkey B/key beyond its value": (valkey.used_memory() - before) / 200_000 - len(value)}


SCENARIOS = [
    Scenario(
        "valkey-fanout",
        "As `fanout`, with the publisher on the receivers' node, and then on a second node.",
        {
            "seawall": lambda: pubsub("seawall", readers=1000),
            "seawall-valkey": lambda: fanout(1),
            "seawall-two-nodes": lambda: fanout(2),
            "nats": lambda: pubsub("nats", readers=1000),
        },
        [
            Target(f"{name} over embedded", ratio("deliveries/s", "seawall", name), "at least", 0.7)
            for name in ("seawall-valkey", "seawall-two-nodes")
        ],
    ),
    Scenario(
        "valkey-topics",
        "As `topics`, with the publisher on the receivers' node, and then on a second node. NATS stores nothing.",
        {
            "seawall": lambda: topics(1, **TOPICS),
            "seawall-two-nodes": lambda: topics(2, **TOPICS),
            "nats": lambda: pubsub("nats", **TOPICS),
        },
        [Target("deliveries/s over NATS's", ratio("deliveries/s"))],
    ),
    Scenario(
        "valkey-topics-100k",
        "As `topics-100k`.",
        {"seawall": lambda: topics(1, **TOPICS_100K), "nats": lambda: pubsub("nats", **TOPICS_100K)},
        [Target("deliveries/s over NATS's", ratio("deliveries/s")), Target("time to subscribe", ratio("subscribe s"))],
    ),
    Scenario(
        "valkey-one-to-one",
        "As `one-to-one`.",
        {"seawall": lambda: fanout(1, readers=1), "nats": lambda: pubsub("nats", readers=1)},
        [Target("deliveries/s over NATS's", ratio("deliveries/s"))],
    ),
    Scenario(
        "valkey-calls",
        f"{TASKS} tasks set and then get {KEYS:,} keys. Seawall waits for a replica, and redis-py does not.",
        {"seawall": lambda: calls(True), "redis-py cluster": lambda: calls(False)},
        [Target("sets/s over redis-py's", ratio("sets/s"), "at least", 2), Target("gets/s over its", ratio("gets/s"))],
    ),
    Scenario(
        "valkey-latency",
        f"From a publish on one node to its delivery on another, at under {RATE} a second. The peer is one server's "
        "plain PUBLISH, which stores nothing.",
        {"seawall": lambda: latency(True), "redis-py on valkey": lambda: latency(False)},
        [Target("median ms", figure("median ms"), "under", 5), Target("over the peer's", ratio("median ms"))],
    ),
    Scenario(
        "valkey-costs",
        f"What an idle node, each of {RECEIVERS:,} connections with a subscription, and each of 200,000 keys cost.",
        {"seawall": costs},
        [],
    ),
]
