"""A fault in one feed, receiver or pattern is repaired or reported, and costs the others nothing."""

import asyncio
import contextlib
from functools import partialmethod

import pytest

import seawall
from seawall.feeds.budget import SMALL_WRITE_BYTES
from seawall.feeds.inline_delivery import FEW_RECEIVERS
from seawall.feeds.slowness import Slowness
from seawall.wire.resp.framing import Notices
from tests.support.waiting import TIMEOUT_S, take, until


class Faulty(Notices):
    """Stands in for the framing of a node's native receivers. The first call of one method, on any of them, fails."""

    def __init__(self, real, faults):
        super().__init__(real.format)
        self.real, self.faults = real, faults

    @classmethod
    def put_in(cls, node, method):
        """Returns a list that is empty once the method has failed."""
        faults = [method]
        for receiver in node.subscriptions.values():
            receiver.framing = receiver.notices = cls(receiver.framing, faults)
        return faults

    def _call(self, method, *arguments):
        if method in self.faults:
            raise RuntimeError(f"a fault in {self.faults.pop()}")
        return getattr(self.real, method)(*arguments)

    write = partialmethod(_call, "write")
    header = partialmethod(_call, "header")
    state = partialmethod(_call, "state")
    end = partialmethod(_call, "end")


@contextlib.contextmanager
def deaf(node, topic):
    """Meanwhile, the node does not find the topic's feed when it hears of a record."""
    feed = node.following.feeds.topics[topic]
    node.following.feeds.remove(feed)
    yield
    node.following.feeds.add(feed)
    feed.released = False


async def values(feed, count):
    return [message.value for message in await take(feed, count, timeout=10)]


async def test_a_feed_that_missed_a_record_starts_again_and_its_subscriber_loses_nothing(serve):
    served = await serve()
    async with seawall.connect(served.url) as fabric, fabric.topic("t").subscribe() as feed:
        with deaf(served.node, b"t"):
            await fabric.topic("t").publish(1)
        await fabric.topic("t").publish(2)
        assert await values(feed, 2) == [1, 2]


async def test_a_redis_subscriber_of_a_feed_that_missed_a_record_is_cut_off(serve):
    served = await serve()
    async with seawall.connect(served.url) as fabric:
        reader, writer = await asyncio.open_connection("127.0.0.1", served.port)
        writer.write(b"SUBSCRIBE t\r\n")
        await reader.readuntil(b":1\r\n")
        with deaf(served.node, b"t"):
            await fabric.topic("t").publish(1)
        await fabric.topic("t").publish(2)
        assert await asyncio.wait_for(reader.read(), 10) == b""
        writer.close()


@pytest.mark.parametrize("receivers", [1, FEW_RECEIVERS + 1], ids=["inline", "cached"])
@pytest.mark.parametrize("method", ["write", "header"])
async def test_an_exception_in_one_feed_loses_no_message_of_any(serve, method, receivers):
    served = await serve()
    async with seawall.connect(served.url) as fabric:
        topics = [fabric.topic(name) for name in "ab"]
        feeds = [await topic.subscribe() for topic in topics for _ in range(receivers)]
        faults = Faulty.put_in(served.node, method)
        await asyncio.gather(*[topic.publish(1) for topic in topics])
        assert [await values(feed, 1) for feed in feeds] == [[1]] * len(feeds) and not faults
        await asyncio.gather(*[topic.publish(2) for topic in topics])
        assert [await values(feed, 1) for feed in feeds] == [[2]] * len(feeds)


@pytest.mark.parametrize("engine_url", [None])
async def test_an_exception_in_a_broadcast_loses_no_message(serve):
    served = await serve()
    fabrics = [await seawall.connect(served.url) for _ in range(6)]
    feeds = [await fabric.topic("t").subscribe() for fabric in fabrics]
    await fabrics[0].topic("t").publish(1)
    assert [await values(feed, 1) for feed in feeds] == [[1]] * 6
    await until(lambda: all(each.at_rest() for each in served.node.subscriptions.values()))  # so no credit wakes them
    faults = Faulty.put_in(served.node, "header")
    large = "x" * SMALL_WRITE_BYTES  # too large for inline delivery
    await fabrics[0].topic("t").publish(large)
    assert [await values(feed, 1) for feed in feeds] == [[large]] * 6 and not faults
    await asyncio.gather(*[fabric.close() for fabric in fabrics])


@pytest.mark.parametrize("engine_url", [None])
async def test_a_pattern_that_fails_is_cut_off_and_the_topic_goes_on(serve):
    served = await serve()
    async with seawall.connect(served.url) as fabric, fabric.topic("t").subscribe() as feed:
        reader, writer = await asyncio.open_connection("127.0.0.1", served.port)
        writer.write(b"PSUBSCRIBE t*\r\n")
        await reader.readuntil(b":1\r\n")
        (subscription,) = served.node.patterns.by_pattern[b"t*"]
        subscription.attach = lambda feed: 1 / 0
        await fabric.topic("t").publish(1)
        assert await values(feed, 1) == [1]
        assert await asyncio.wait_for(reader.read(), TIMEOUT_S) == b""
        writer.close()


@pytest.mark.slow
@pytest.mark.parametrize("engine_url", [None])
async def test_a_receiver_whose_check_fails_leaves_the_others_checked(serve):
    served = await serve()
    async with seawall.connect(served.url) as fabric:
        topic = fabric.topic("t")
        feeds = [await topic.subscribe(name=name) for name in ("stalled", "faulty", "stalled")]
        (faulty,) = (each for each in served.node.subscriptions.values() if each.requested.name == "faulty")
        faulty.health.slowness = Slowness(None)
        await topic.publish(1)
        await until(lambda: feeds[0].stats.state == feeds[2].stats.state == "slow", timeout=10)
        assert faulty.state == "gone" and await values(feeds[1], 1) == [1]


@pytest.mark.parametrize("engine_url", [None])
@pytest.mark.slow
async def test_a_part_whose_tick_fails_does_not_stop_the_later_parts(serve, monkeypatch):
    served = await serve()
    monkeypatch.setattr(served.node.peers, "tick", lambda: 1 / 0)
    async with seawall.connect(served.url) as fabric, fabric.topic("t").subscribe() as feed:
        await fabric.topic("t").publish(1)
        await until(lambda: feed.stats.state == "slow", timeout=10)
