"""Receivers that come and go. Each visit has a transport, a policy and a pace, and either settles or walks away."""

import asyncio
import contextlib
import itertools

from seawall import TooSlow, Unavailable
from tests.soak import transports
from tests.soak.books import MapBook, TopicBook
from tests.soak.fabrics import TIMEOUT
from tests.soak.reading import PACES, Reading
from tests.soak.transports import BROKEN, BROWSERS, Refused
from tests.soak.writers import BLOCKED, BOARD, TOPICS, number_of

POLICIES = "spool", "conflate", "drop", "block", "disconnect"
BY_DATAGRAM = "conflate", "drop", "disconnect"
KINDS = {
    ("topic", "tcp"): POLICIES,
    ("topic", "udp"): BY_DATAGRAM,
    ("topic", "multicast"): BY_DATAGRAM,
    ("topic", "redis"): ("spool",),
    ("topic", "pattern"): ("spool",),
    ("topic", "sse"): POLICIES,
    ("topic", "websocket"): POLICIES,
    ("map", "tcp"): POLICIES,
    ("map", "sse"): POLICIES,
    ("map", "websocket"): POLICIES,
}


async def churn(fabric, writers, findings, kind, transport, lane):
    """Goes through every policy at every pace, again and again."""
    rng = fabric.rng((kind, transport, lane))
    plans = list(itertools.product(KINDS[kind, transport], PACES))
    for policy, pace in itertools.cycle(rng.sample(plans, len(plans))):
        if not await fabric.rest(rng.uniform(0, 0.5)):
            return
        visit = Visit(fabric, writers, rng, kind, transport, policy)
        with findings.about(f"{fabric.name}: {pace} {visit.name}, {visit.options}"):
            await visit.pay(pace)


class Visit:
    def __init__(self, fabric, writers, rng, kind, transport, policy):
        self._fabric, self._kind, self._transport, self._policy = fabric, kind, transport, policy
        self.name = f"{kind}-{transport}-{next(fabric.serial)}"
        self._writer = writers[BOARD if kind == "map" else BLOCKED if policy == "block" else rng.choice(TOPICS[:-1])]
        self._node, self._own_client = rng.choice(fabric.nodes), rng.random() < 0.5
        self._seconds, self._settles = rng.uniform(1, 3 if policy == "block" else 7), rng.random() < 0.5
        self._book = None
        self.options = {"on_slow": policy, "max_lag": rng.choice((50, 400))}
        if rng.random() < 0.15:
            self.options["max_age"] = "500ms" if transport in BROWSERS else 0.5
        if transport in ("redis", "pattern"):
            self.options = {}
        elif kind == "topic" and (policy == "conflate" or rng.random() < 0.5):  # else its start could not be told
            positions = self._writer.positions
            self.options["since"] = rng.choice((positions[-1], rng.choice(positions)))
        if (kind, transport) == ("topic", "tcp") and rng.random() < 0.2:
            self.options["durable"] = self.name  # left to expire

    async def pay(self, pace):
        fabric = self._fabric
        kills = fabric.kills[self._node]
        marks = fabric.faults.mark, kills.mark
        try:
            async with contextlib.AsyncExitStack() as stack:
                async with asyncio.timeout(2 * TIMEOUT):
                    feed = await self._open(stack)
                await self._read(feed, pace, marks[0])
        except TooSlow as error:
            assert self._policy == "disconnect", error
            if error.position and self._kind == "topic" and self._book and self._book.begun:
                assert number_of(error.position) == self._book.last, f"to resume at {error.position}: {self._book}"
            fabric.counts["cut off"] += 1
        except Refused:
            fabric.counts["refused"] += 1
        except Unavailable:
            if self._book or not fabric.faults.since(marks[0]):
                raise
        except BROKEN as error:
            if isinstance(error, TimeoutError) or not kills.since(marks[1]):
                raise

    async def _read(self, feed, pace, mark):
        fabric = self._fabric
        if self._kind == "map":
            self._book = MapBook(self._writer)
        else:
            self._book = TopicBook(self._writer, self._policy, self.options.get("since"))
        reading = Reading(fabric, self.name, feed, self._book)
        first = self._settles and self._transport != "pattern" and await reading.row()
        await reading.at_pace(pace, self._seconds)
        if self._settles:
            await reading.settle(
                lambda row: first and (row.node, row.id) == (first.node, first.id) and not fabric.faults.since(mark)
            )
            fabric.counts.update([f"settled: {self._kind} by {self._transport}", f"settled: on_slow {self._policy}"])
        fabric.counts["visits"] += 1
        if self._book.counts:
            may_lose = self._policy in ("drop", "conflate") or self._transport in ("udp", "multicast")
            may_lose = may_lose or self.options.keys() & {"since", "max_age"} or fabric.faults.since(mark)
            assert may_lose or not self._book.lost, f"it lost messages: {self._book}"
            fabric.counts.update(conflated=self._book.conflated, lost=self._book.lost)

    async def _open(self, stack):
        name, feed, transport, enter = self.name, self._writer.name, self._transport, stack.enter_async_context
        if transport == "redis":
            return await enter(transports.redis(self._node, name, "SUBSCRIBE", feed))
        if transport == "pattern":
            return await enter(transports.redis(self._node, name, "PSUBSCRIBE", f"*{feed[2:]}"))
        if transport in BROWSERS:
            path = f"/watch/{feed}" if self._kind == "map" else f"/subscribe/{feed}"
            return await enter(BROWSERS[transport](self._node, path, name=name, **self.options))
        client = await enter(self._fabric.connect()) if self._own_client else self._fabric.client
        if self._kind == "map":
            return await enter(client.map(feed).watch(name=name, **self.options))
        return await enter(await transports.subscribed(client.topic(feed), transport, name=name, **self.options))
