"""Native receivers that stall in either of two ways, and the check of what they get when they read again."""

import asyncio
import contextlib
import os
from collections import Counter
from collections.abc import AsyncIterable, AsyncIterator, Iterable
from dataclasses import dataclass
from typing import Any

import hiredis

import seawall
from bench.payloads import number_of
from bench.resp import Connection
from bench.scenario import Figures
from bench.servers import Server
from seawall import Loss, Message, TooSlow
from seawall.events import Policy

SILENCE = 60
WINDOW = 65_536
TIMEOUT_S = 60


@dataclass(frozen=True)
class Stall:
    name: str
    topic: str
    policy: Policy
    reads_socket: bool
    """If so it is the Python client, and its application takes nothing. If not, nothing reads its socket."""


class UnreadSocket:
    """A feed with the most credit, whose socket is read only while it is iterated over."""

    def __init__(self, connection: Connection, stall: Stall) -> None:
        self._connection = connection
        connection.call("HELLO", 3)
        connection.call("SW.HELLO", 1, os.urandom(16), 0, SILENCE * 1000)
        options = "name", stall.name, "on_slow", stall.policy, "window", WINDOW
        if isinstance(reply := connection.call("SW.SUBSCRIBE", 1, 10_000, stall.topic, *options)[1], Exception):
            raise reply
        connection.socket.setblocking(False)

    def beat(self) -> None:
        with contextlib.suppress(OSError):  # a connection that was cut off fails its audit
            self._connection.send("SW.PING")

    async def __aiter__(self) -> AsyncIterator[Message[bytes] | Loss]:
        reader, taken = hiredis.Reader(), 0
        while data := await asyncio.get_running_loop().sock_recv(self._connection.socket, 1 << 18):
            reader.feed(data)
            while push := reader.gets():
                if push[0] == b"events":
                    taken += len(push[4]) // 3
                    for value in push[4][2::3]:
                        yield Message(value, None, "")
                elif push[0] == b"loss":
                    taken += 1
                    yield Loss(push[2], push[4].decode())
                elif push[0] == b"end" and push[2].startswith(b"TOOSLOW"):
                    raise TooSlow(push[2].decode())
            self._connection.send("SW.CREDIT", 1, taken, WINDOW, 0)


Feeds = dict[Stall, AsyncIterable[Any]]


@contextlib.asynccontextmanager
async def stalled(server: Server, stalls: Iterable[Stall]) -> AsyncIterator[Feeds]:
    """Subscribes each on a connection of its own. All send heartbeats, so that none is taken for dead."""
    feeds: Feeds = {}

    async def beat() -> None:
        while True:
            await asyncio.sleep(SILENCE / 4)
            for feed in feeds.values():
                if isinstance(feed, UnreadSocket):
                    feed.beat()

    async with contextlib.AsyncExitStack() as stack:
        stack.callback(asyncio.create_task(beat()).cancel)
        for stall in stalls:
            if stall.reads_socket:
                fabric = await stack.enter_async_context(seawall.connect(server.url, dead_after=SILENCE))
                topic = fabric.topic(stall.topic, type=bytes)
                feeds[stall] = await topic.subscribe(name=stall.name, on_slow=stall.policy)
            else:
                feeds[stall] = UnreadSocket(stack.enter_context(Connection(server.port)), stall)
        yield feeds


async def audit(feeds: Feeds, published: int, keys: int = 1) -> Figures:
    """Reads the feeds to their end, all at once. Message `n` of each topic had the key `n % keys`."""
    faults = Counter({"missing": 0, "misordered": 0})
    for found in await asyncio.gather(*(_audit(feed, s.policy, published, keys) for s, feed in feeds.items())):
        faults.update(found)
    return dict(faults)


async def _audit(feed: AsyncIterable[Any], policy: Policy, published: int, keys: int) -> Figures:
    """Only `drop` may be told of a loss, only `disconnect` cut off, and `conflate` must get the newest of each key."""
    may_skip_below = published - keys if policy == "conflate" else 0
    expected = missing = misordered = 0
    try:
        async with asyncio.timeout(TIMEOUT_S):
            async for event in feed:
                if isinstance(event, Loss):
                    expected += (event.count or 0) if policy == "drop" else 0
                elif (number := number_of(event.value)) < expected:
                    misordered += 1
                else:
                    missing += max(0, number - max(expected, may_skip_below))
                    expected = number + 1
                if expected >= published:
                    break
    except TooSlow:
        if policy == "disconnect":
            expected = published
    except TimeoutError:
        pass
    return {"missing": missing + abs(published - expected), "misordered": misordered}
