"""The near cache and counters: what a hit costs, and what is left of a hot key by the time it reaches the engine."""

import asyncio
import contextlib
import random
import time
from collections.abc import Awaitable, Callable
from typing import Any

import redis
import redis.asyncio
import uvloop
from msgspec.json import encode

import seawall
from bench import cluster
from bench.payloads import quote
from bench.scenario import Figures, Scenario, Target, figure, ratio
from bench.scenarios.valkey import fabric as on_valkey
from bench.servers import LOOPBACK, running

SECONDS = 1.0
VALUES = {
    "flat": quote(1),
    "nested": {"n": 1, "bids": [[187.2, 300], [187.1, 500]], "asks": [[187.4, 200]], "at": "NY"},
}
READERS, COLD_KEYS, HOT_SHARE, HOT_WRITES, HOT_SECONDS = 64, 20_000, 0.9, 10, 4.0
INCREMENTS = 1_000_000


def plain_rate(get: Callable[[str], object], key: str) -> float:
    count, start = 0, time.monotonic()
    while (elapsed := time.monotonic() - start) < SECONDS:
        for _ in range(1000):
            get(key)
        count += 1000
    return count / elapsed


async def awaited_rate(get: Callable[[str], Awaitable[object]], key: str) -> float:
    count, start = 0, time.monotonic()
    while (elapsed := time.monotonic() - start) < SECONDS:
        for _ in range(1000):
            await get(key)
        count += 1000
        await asyncio.sleep(0)
    return count / elapsed


def near_hits() -> Figures:
    async def awaited(url: str) -> Figures:
        async with seawall.connect(url) as fabric:
            quotes = fabric.map("quotes", near_cache=10_000)
            return {f"{key}, asyncio": await awaited_rate(quotes.get, key) for key in VALUES}

    with running("seawall") as node, seawall.sync.connect(node.url) as fabric:
        quotes = fabric.map("quotes", near_cache=10_000)
        quotes.set_many(VALUES)
        found = {f"{key}, sync": plain_rate(quotes.get, key) for key in VALUES}
        return found | uvloop.run(awaited(node.url)) | {"wrong": quotes.get_many(VALUES) != VALUES}


def valkey_gets() -> Figures:
    """They do not decode the value, as a hit does."""

    async def awaited(port: int) -> Figures:
        async with redis.asyncio.Redis(host=LOOPBACK, port=port) as client:
            return {f"{key}, asyncio": await awaited_rate(client.get, key) for key in VALUES}

    with running("valkey") as server, redis.Redis(LOOPBACK, server.port) as client:
        client.mset({key: encode(value) for key, value in VALUES.items()})
        return {f"{key}, sync": plain_rate(client.get, key) for key in VALUES} | uvloop.run(awaited(server.port))


def lookups(valkey: cluster.Cluster) -> list[int]:
    """Of keys, on each primary, as it counts them itself."""
    with redis.RedisCluster(*valkey.seed) as client:
        found = client.info("commandstats", target_nodes=client.PRIMARIES)
    return [
        sum(found[at].get(f"cmdstat_{name}", {}).get("calls", 0) for name in ("get", "hget")) for at in sorted(found)
    ]


def hot_key(near_cache: int | None) -> Figures:
    """With `None`, it is redis-py on the cluster itself."""

    async def run(valkey: cluster.Cluster, url: str) -> Figures:
        async with contextlib.AsyncExitStack() as stack:
            clients: list[Any] = []
            for _ in range(READERS):
                client = seawall.connect(url) if url else redis.asyncio.RedisCluster(*valkey.seed)
                client = await stack.enter_async_context(client)
                clients.append(client.map("quotes", near_cache=near_cache) if url else client)
            value = quote(1) if url else encode(quote(1))
            for first in range(0, COLD_KEYS, 50):
                await asyncio.gather(*(clients[0].set(str(n), value) for n in range(first, first + 50)))
            await asyncio.gather(*(client.get("0") for client in clients))
            before = lookups(valkey)
            await asyncio.sleep(HOT_SECONDS)
            idle, end, reads, wrong = lookups(valkey), time.monotonic() + HOT_SECONDS, 0, 0

            async def read(client: Any, rng: random.Random) -> None:
                nonlocal reads, wrong
                while time.monotonic() < end:
                    found = await client.get("0" if rng.random() < HOT_SHARE else str(rng.randrange(COLD_KEYS)))
                    reads, wrong = reads + 1, wrong + (found != value)

            async def write() -> None:
                while time.monotonic() < end:
                    await clients[0].set("0", value)
                    await asyncio.sleep(1 / HOT_WRITES)

            await asyncio.gather(write(), *(read(client, random.Random(n)) for n, client in enumerate(clients)))
            load = [c - b - (b - a) for a, b, c in zip(before, idle, lookups(valkey), strict=True)]
        return {"reads/s": reads / HOT_SECONDS, "busiest over mean": max(load) * len(load) / sum(load), "wrong": wrong}

    with on_valkey(0 if near_cache is None else 1) as (valkey, nodes):
        return uvloop.run(run(valkey, nodes[0].url if nodes else ""))


def counter() -> Figures:
    """The writes are counted in the map's change log."""

    async def run(url: str) -> Figures:
        async with seawall.connect(url) as fabric, fabric.map("likes").watch(on_slow="spool") as changes:
            likes, busy = fabric.counter("likes"), 0.0
            for _ in range(1000):
                start = time.monotonic()
                for _ in range(INCREMENTS // 1000):
                    likes.add("post")
                busy += time.monotonic() - start
                await asyncio.sleep(0.01)
            await likes.flush()
            stored, writes = await fabric.map("likes").get("post"), 0
            async for change in changes:
                writes += isinstance(change, seawall.Put)
                if getattr(change, "value", None) == stored:
                    break
        return {"engine writes": writes, "ns an addition": busy / INCREMENTS * 1e9, "wrong": abs(stored - INCREMENTS)}

    with running("seawall") as node:
        return uvloop.run(run(node.url))


SCENARIOS = [
    Scenario(
        "near-cache",
        "One caller gets one key over and over: about 100 B of JSON, either a flat object or one that holds lists.",
        {"seawall": near_hits, "redis-py on valkey": valkey_gets},
        [
            Target(f"{name}: gets/s over redis-py's", ratio(name), *(("at least", 100) if key == "flat" else ()))
            for key in VALUES
            for name in (f"{key}, asyncio", f"{key}, sync")
        ],
    ),
    Scenario(
        "hot-key",
        f"{READERS} clients read from three shards: {HOT_SHARE:.0%} one key, which changes {HOT_WRITES} times a "
        f"second, and the rest any of {COLD_KEYS:,}. A shard's load is its lookups, less those of the idle node.",
        {
            "seawall": lambda: hot_key(10_000),
            "seawall, no near cache": lambda: hot_key(0),
            "redis-py on valkey": lambda: hot_key(None),
        },
        [
            Target("the busiest shard's load over the mean", figure("busiest over mean"), "at most", 1.5),
            Target("reads/s over redis-py's", ratio("reads/s")),
        ],
    ),
    Scenario(
        "counter",
        f"{INCREMENTS:,} additions to one key, spread over about ten seconds, and a flush.",
        {"seawall": counter},
        [Target("engine writes", figure("engine writes"), "under", 1000, max)],
    ),
]
