"""Receivers that last as long as the run, so that whatever one of them gathers has time to show."""

import asyncio
import contextlib
import math

from tests.soak import transports
from tests.soak.books import MapBook, TopicBook
from tests.soak.fabrics import TIMEOUT
from tests.soak.reading import PACES, Reading
from tests.soak.transports import BROKEN, Refused
from tests.soak.writers import BOARD, TOPICS
from tests.support.waiting import until


async def subscriber(fabric, writers, transport, policy):
    publisher, name = writers[TOPICS[0]], f"resident-{transport}"
    since = publisher.positions[-1]
    topic = fabric.client.topic(publisher.name)
    async with await transports.subscribed(topic, transport, name=name, on_slow=policy, since=since) as feed:
        await _stay(fabric, name, feed, TopicBook(publisher, policy, since), spools=policy == "spool")


async def watcher(fabric, writers):
    async with fabric.client.map(BOARD).watch(name="resident-watcher") as feed:
        await _stay(fabric, "resident-watcher", feed, MapBook(writers[BOARD]))


async def _stay(fabric, name, feed, book, spools=False):
    """A spool is kept for a connected receiver, so only the death of a node excuses a loss from one."""
    reading, rng, kills = Reading(fabric, name, feed, book), fabric.rng(name), fabric.kills[fabric.nodes[-1]]
    while not fabric.ending.is_set():
        mark, lost = kills.mark, spools and book.lost
        await reading.at_pace(rng.choice(PACES), rng.uniform(5, 20))
        await reading.settle()
        assert not spools or book.lost == lost or kills.since(mark), f"a spool lost messages: {book}"


async def mirrors(fabric, writers):
    """One stays, and others come and go."""
    writer, board = writers[BOARD], fabric.client.map(BOARD)
    async with board.mirror() as lasting:
        while not fabric.ending.is_set():
            async with board.mirror() as passing:
                await fabric.rest(5)
                with writer.held():
                    await until(lambda: writer.idle and lasting.copy() == passing.copy() == writer.entries, TIMEOUT)
            fabric.counts["settled: mirrors"] += 1


async def durable(fabric, publisher):
    """It leaves and returns. Each time it must start after what it acknowledged, and skip nothing.

    It also keeps its topic from being forgotten, should a restart take longer than `history_age`.
    """
    name = f"durable-{publisher.name}"
    rng = fabric.rng(name)
    since, acknowledged, last = publisher.positions[-1], 0, math.inf
    while not fabric.ending.is_set():
        async with fabric.client.topic(publisher.name).subscribe(name=name, durable="kept", since=since) as feed:
            book = TopicBook(publisher, "spool", since)
            reading = Reading(fabric, name, feed, book)
            await reading.settle()
            assert acknowledged <= book.start <= last, f"it acknowledged {acknowledged} and had {last}: {book}"
            await feed.ack()
            acknowledged = book.last
            await reading.at_pace(rng.choice(PACES), rng.uniform(1, 5))
            assert not book.lost, book
        since, last = None, book.last
        fabric.counts["settled: durable"] += 1
        await fabric.rest(rng.uniform(0, 4))


async def pattern(fabric, writers):
    """It matches every topic, the one-off ones too."""
    node = fabric.nodes[0]
    while await fabric.rest(0.2):
        mark = fabric.kills[node].mark
        try:
            async with transports.redis(node, "resident-pattern", "PSUBSCRIBE", "*") as feed:
                books = {topic: TopicBook(writers[topic], "spool") for topic in TOPICS}
                while not fabric.ending.is_set():
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(0.2):
                            while event := await feed.next():
                                if feed.topic in books:
                                    books[feed.topic].enter(event)
        except Refused:
            fabric.counts["refused"] += 1
        except BROKEN:
            if not fabric.kills[node].since(mark):
                raise
