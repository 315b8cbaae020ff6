"""Seawall's asyncio client against a node, beside redis-py's against Valkey.

Both run on uvloop, parse with hiredis, and turn the same values to and from JSON with msgspec. redis-py has its default
pool, which gives each task a connection.
"""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from typing import Any

import redis.asyncio
import redis.utils
import uvloop
from msgspec.json import decode, encode

import seawall
from bench.payloads import quote
from bench.resp import Connection, chunks
from bench.scenario import Figures, Scenario, Target, ratio
from bench.servers import LOOPBACK, Server, running

TASKS = 64
SECONDS = 1.5
BURST = 100_000  # well within what Valkey holds for a subscriber
TIMEOUT_S = 30


class SeawallClient:
    server = "seawall"

    def __init__(self, server: Server) -> None:
        self._fabric = seawall.connect(server.url)

    async def open(self) -> None:
        quotes = (await self._fabric).map("quotes")
        self.get, self.set = quotes.get, quotes.set

    async def subscribe(self) -> None:
        self._feed = await self._fabric.topic("quotes").subscribe()

    async def take(self, count: int, numbers: list[int]) -> None:
        async for message in self._feed:
            numbers.append(message.value["n"])
            if len(numbers) == count:
                return

    async def aclose(self) -> None:
        await self._fabric.close()


class RedisClient:
    server = "valkey"

    def __init__(self, server: Server) -> None:
        if not redis.utils.HIREDIS_AVAILABLE:
            raise RuntimeError("redis-py is not using hiredis, so the comparison would be unfair")
        self._redis = redis.asyncio.Redis(host=LOOPBACK, port=server.port)
        self._pubsub = self._redis.pubsub()

    async def open(self) -> None:
        await self._redis.ping()

    async def get(self, key: str) -> Any:
        return decode(await self._redis.get(f"quotes:{key}"))

    async def set(self, key: str, value: Any) -> None:
        await self._redis.set(f"quotes:{key}", encode(value))

    async def subscribe(self) -> None:
        await self._pubsub.subscribe("quotes")
        await self._pubsub.get_message(timeout=TIMEOUT_S)

    async def take(self, count: int, numbers: list[int]) -> None:
        async for message in self._pubsub.listen():
            numbers.append(decode(message["data"])["n"])
            if len(numbers) == count:
                return

    async def aclose(self) -> None:
        await self._pubsub.aclose()
        await self._redis.aclose()


Client = SeawallClient | RedisClient


def measure(kind: type[Client]) -> Figures:
    async def run(server: Server) -> Figures:
        async with contextlib.aclosing(kind(server)) as client:
            await client.open()
            return await _calls(client) | await _messages(client, server)

    with running(kind.server) as server:
        return uvloop.run(run(server))


async def _calls(client: Client) -> Figures:
    """Each task sets a key of its own to ever newer values, and must then get the last."""
    values, wrong = [quote(0)] * TASKS, 0

    async def set(task: int) -> None:
        values[task] = quote(values[task]["n"] + 1)
        await client.set(str(task), values[task])

    async def get(task: int) -> None:
        nonlocal wrong
        if await client.get(str(task)) != values[task]:
            wrong += 1

    await asyncio.gather(*map(set, range(TASKS)))  # opens the pool's connections
    sets = await _rate(set)
    return {"gets/s": await _rate(get), "sets/s": sets, "wrong": wrong}


async def _rate(call: Callable[[int], Awaitable[None]]) -> float:
    async def repeat(task: int) -> int:
        count = 0
        while time.monotonic() < start + SECONDS:
            await call(task)
            count += 1
        return count

    start = time.monotonic()
    return sum(await asyncio.gather(*map(repeat, range(TASKS)))) / (time.monotonic() - start)


async def _messages(client: Client, server: Server) -> Figures:
    """Each burst is published with the clock and the client's loop stopped, so the publisher is never the limit."""
    await client.subscribe()
    sent = taken = misordered = 0
    seconds = busy = 0.0
    with Connection(server.port) as publisher:
        while seconds < SECONDS and sent < 3 * BURST:
            burst, numbers = range(sent, sent + BURST), []
            publisher.pipeline(chunks(("PUBLISH", "quotes", encode(quote(n))) for n in burst))
            start, cpu = time.monotonic(), time.process_time()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(client.take(BURST, numbers), TIMEOUT_S)
            seconds += time.monotonic() - start
            busy += time.process_time() - cpu
            sent, taken = sent + BURST, taken + len(numbers)
            misordered += sum(map(int.__ne__, numbers, burst))
    return {
        "messages/s": taken / seconds,
        "subscriber busy %": 100 * busy / seconds,
        "missing": sent - taken,
        "misordered": misordered,
    }


SCENARIO = Scenario(
    "client",
    f"{TASKS} tasks set and get about 100 B of JSON. Then one subscriber takes in and decodes bursts of {BURST:,}.",
    {"seawall": lambda: measure(SeawallClient), "redis-py on valkey": lambda: measure(RedisClient)},
    [
        Target("gets/s over redis-py's", ratio("gets/s"), "at least", 4),
        Target("messages/s over redis-py's", ratio("messages/s"), "at least", 5),
        Target("sets/s over redis-py's", ratio("sets/s")),
    ],
)
