"""Writers and receivers on two nodes, and the check that nothing was lost, repeated or undone.

No call may fail, so each counter must end at the number of calls made, and each topic must hold 1, 2, 3 and so on.
"""

import asyncio
import time
from collections import defaultdict

import redis.asyncio as redis

import seawall
from seawall import Message, Put, Reset, Synced
from seawall.engine.valkey.partitions import PARTITIONS, Partition, partition_of
from tests.support.waiting import take, until

TIMEOUT = 60
SLOTS = [Partition(index, "seawall").slot for index in range(PARTITIONS)]


def names(prefix, written_as):
    """One that lands in each of six partitions, two to a shard."""
    found = {partition_of(written_as(name).encode()): name for name in (f"{prefix}{n}" for n in range(1000))}
    return {found[index]: SLOTS[index] for index in range(5, PARTITIONS, 11)}


TOPICS = names("t", str)
COUNTERS = names("c", "counts:{}".format)


class Workload:
    def __init__(self, nodes, pause=0):
        """The second node may be killed, so Redis subscribers, which cannot resume, use the first."""
        self.nodes, self._pause = nodes, pause
        self.written = dict.fromkeys([*TOPICS, *COUNTERS], 0)
        self.acknowledged_at = defaultdict(list)
        self._received = defaultdict(list)
        self._watched = []
        self._writing = True
        self._writers, self._readers, self._clients = [], [], []

    async def start(self):
        url = f"{self.nodes[0].url},127.0.0.1:{self.nodes[1].port}"
        self._clients = [await self._client_at(url, node) for node in self.nodes]
        for number, fabric in enumerate(self._clients):
            self._watched.append({})
            self._readers.append(self._watch(await fabric.map("counts").watch(on_slow="spool"), self._watched[-1]))
            for topic in TOPICS:
                feed = await fabric.topic(topic).subscribe(durable="durable" if number else None)
                self._readers.append(self._read(feed, self._received[number, topic]))
        self._plain = redis.Redis(port=self.nodes[0].port, host="127.0.0.1", retry=None, socket_timeout=None).pubsub()
        await self._plain.psubscribe("t*")
        await self._plain.get_message(timeout=TIMEOUT)
        self._readers = list(map(asyncio.create_task, [*self._readers, self._read_pattern()]))
        self._writers = [
            asyncio.create_task(write(self._clients[number % 2], name))
            for write, group in ((self._publish, TOPICS), (self._count, COUNTERS))
            for number, name in enumerate(group)
        ]
        await self.makes_progress()

    async def makes_progress(self, writes=24):
        goals = {name: count + writes for name, count in self.written.items()}
        await self._until(lambda: all(self.written[name] >= goal for name, goal in goals.items()))

    def longest_pause(self, since):
        """The most time from then until a writer had an answer."""
        return max(next(at for at in times if at > since) for times in self.acknowledged_at.values()) - since

    async def check(self):
        self._writing = False
        await asyncio.gather(*self._writers)
        counts = {name: self.written[name] for name in COUNTERS}
        assert await self._clients[0].map("counts").get_many(COUNTERS) == counts
        await self._until(lambda: all(watched == counts for watched in self._watched))
        await self._until(lambda: all(len(got) >= self.written[topic] for (_, topic), got in self._received.items()))
        for (who, topic), got in self._received.items():
            assert [value for value, _ in got] == list(range(1, self.written[topic] + 1)), (who, topic)
            if who != "pattern":  # the log has just what was received, and each position still leads into it
                for start in (0, len(got) // 2, len(got) - 2):
                    async with self._clients[0].topic(topic).subscribe(since=got[start][1]) as replay:
                        events = await take(replay, min(len(got) - start - 1, 100 if start else len(got)))
                    assert [event.value for event in events] == list(range(start + 2, start + 2 + len(events)))

    async def close(self):
        for task in (*self._writers, *self._readers):
            task.cancel()
        await asyncio.gather(*self._writers, *self._readers, return_exceptions=True)
        await self._plain.aclose()
        for fabric in self._clients:
            await fabric.close()

    async def _client_at(self, url, node):
        """One that may fail over, and starts at this node."""
        while True:
            fabric = await seawall.connect(url, timeout=TIMEOUT)
            async with (
                seawall.connect(node.url) as direct,
                direct.topic("here").subscribe(),
                fabric.topic("here").subscribe(),
            ):
                if len({each.node for each in await direct.receivers() if each.feed == "here"}) == 1:
                    return fabric
            await fabric.close()

    async def _until(self, condition):
        def holds():
            for task in (*self._writers, *self._readers):
                if task.done():
                    task.result()
            return condition()

        await until(holds, TIMEOUT)

    async def _publish(self, fabric, topic):
        while self._writing:
            first = self.written[topic] + 1
            await asyncio.gather(*(fabric.topic(topic).publish(n) for n in range(first, first + 4)))
            await self._acknowledged(topic, 4)

    async def _count(self, fabric, key):
        while self._writing:
            first = self.written[key] + 1
            assert await asyncio.gather(*(fabric.map("counts").incr(key) for _ in range(4))) == [
                *range(first, first + 4)
            ]
            await self._acknowledged(key, 4)

    async def _acknowledged(self, name, count):
        self.written[name] += count
        self.acknowledged_at[name].append(time.monotonic())
        await asyncio.sleep(self._pause)

    async def _read(self, feed, got):
        async for event in feed:
            assert isinstance(event, Message), event
            got.append((event.value, event.position))

    async def _read_pattern(self):
        async for message in self._plain.listen():
            assert message["type"] == "pmessage", "the pattern's subscriber was cut off"
            self._received["pattern", message["channel"].decode()].append((int(message["data"]), None))

    async def _watch(self, feed, seen):
        """Only a move to another node may reset it, and even then no count goes back."""
        synced = False
        async for event in feed:
            if isinstance(event, Put):
                last = seen.get(event.key, 0)
                assert event.value == last + 1 if synced else event.value >= last, (event, last)
                seen[event.key] = event.value
            elif isinstance(event, Reset):
                assert event.reason in ("", "the node does not hold that position")
                assert self.nodes[1].killed or not synced
                synced = False
            else:
                assert isinstance(event, Synced), event
                synced = True
