"""A fault in one feed, receiver or pattern is repaired or reported, and costs the others nothing."""

import asyncio

import pytest

import seawall
from seawall.feeds.cached_log import Cache
from seawall.feeds.receiver import Receiver
from seawall.wire.resp.framing import NativeFraming
from tests.support.waiting import TIMEOUT_S, take, until


def fail_once(monkeypatch, owner, name, when=lambda *arguments: True):
    """Returns a list that is empty until the method has failed."""
    method, failures = getattr(owner, name), []

    def failing(*arguments):
        if not failures and when(*arguments):
            failures.append(name)
            raise RuntimeError("a fault")
        return method(*arguments)

    monkeypatch.setattr(owner, name, failing)
    return failures


async def values(feed, count):
    return [message.value for message in await take(feed, count, timeout=10)]


async def test_a_feed_that_missed_a_record_starts_again_and_its_subscriber_loses_nothing(serve, monkeypatch):
    served = await serve()
    async with seawall.connect(served.url) as fabric, fabric.topic("t").subscribe() as feed:
        with monkeypatch.context() as deaf:
            deaf.setattr(served.node, "appended", lambda *news: None)
            await fabric.topic("t").publish(1)
        await fabric.topic("t").publish(2)
        assert await values(feed, 2) == [1, 2]


async def test_a_redis_subscriber_of_a_feed_that_missed_a_record_is_cut_off(serve, monkeypatch):
    served = await serve()
    async with seawall.connect(served.url) as fabric:
        reader, writer = await asyncio.open_connection("127.0.0.1", served.port)
        writer.write(b"SUBSCRIBE t\r\nPSUBSCRIBE t*\r\n")
        await reader.readuntil(b":2\r\n")
        with monkeypatch.context() as deaf:
            deaf.setattr(served.node, "appended", lambda *news: None)
            await fabric.topic("t").publish(1)
        await fabric.topic("t").publish(2)
        assert await asyncio.wait_for(reader.read(), 10) == b""
        writer.close()


@pytest.mark.parametrize(
    ("owner", "name", "receivers"),
    [(Cache, "append", 5), (NativeFraming, "encode", 1), (NativeFraming, "encode", 5), (NativeFraming, "header", 5)],
    ids=["caching", "encoding for one", "encoding for many", "one receiver's header"],
)
async def test_an_exception_in_one_feed_loses_no_message_of_any(serve, monkeypatch, owner, name, receivers):
    served = await serve()
    async with seawall.connect(served.url) as fabric:
        topics = [fabric.topic(name) for name in "ab"]
        feeds = [await topic.subscribe() for topic in topics for _ in range(receivers)]
        failures = fail_once(monkeypatch, owner, name)
        await asyncio.gather(*[topic.publish(1) for topic in topics])
        assert [await values(feed, 1) for feed in feeds] == [[1]] * len(feeds) and failures
        await asyncio.gather(*[topic.publish(2) for topic in topics])
        assert [await values(feed, 1) for feed in feeds] == [[2]] * len(feeds)


@pytest.mark.parametrize("engine_url", [None])
async def test_an_exception_in_a_broadcast_loses_no_message(serve, monkeypatch):
    served = await serve()
    fabrics = [await seawall.connect(served.url) for _ in range(6)]
    feeds = [await fabric.topic("t").subscribe() for fabric in fabrics]
    await fabrics[0].topic("t").publish(1)
    assert [await values(feed, 1) for feed in feeds] == [[1]] * 6
    await until(lambda: all(each.at_rest() for each in served.node.subscriptions.values()))  # so no credit wakes them
    failures = fail_once(monkeypatch, NativeFraming, "header")
    await fabrics[0].topic("t").publish(2)
    assert [await values(feed, 1) for feed in feeds] == [[2]] * 6 and failures
    await asyncio.gather(*[fabric.close() for fabric in fabrics])


@pytest.mark.parametrize("engine_url", [None])
async def test_a_pattern_that_fails_is_cut_off_and_the_topic_goes_on(serve, monkeypatch):
    served = await serve()
    async with seawall.connect(served.url) as fabric, fabric.topic("t").subscribe() as feed:
        reader, writer = await asyncio.open_connection("127.0.0.1", served.port)
        writer.write(b"PSUBSCRIBE t*\r\n")
        await reader.readuntil(b":1\r\n")
        fail_once(monkeypatch, served.node, "attach")
        await fabric.topic("t").publish(1)
        assert await values(feed, 1) == [1]
        assert await asyncio.wait_for(reader.read(), TIMEOUT_S) == b""
        writer.close()


@pytest.mark.slow
async def test_a_receiver_whose_check_fails_leaves_the_others_checked(fabric, monkeypatch):
    topic = fabric.topic("t")
    feeds = [await topic.subscribe(name=name) for name in ("faulty", "stalled")]

    def check(receiver, now, check=Receiver.check):
        if receiver.requested.name == "faulty":
            raise RuntimeError("a fault")
        check(receiver, now)

    monkeypatch.setattr(Receiver, "check", check)
    await topic.publish(1)
    await until(lambda: feeds[1].stats.state == "slow", timeout=10)
    assert await values(feeds[0], 1) == [1]


@pytest.mark.parametrize("engine_url", [None])
@pytest.mark.slow
async def test_a_part_whose_tick_fails_does_not_stop_the_later_parts(serve, monkeypatch):
    served = await serve()
    monkeypatch.setattr(served.node.peers, "tick", lambda: 1 / 0)
    async with seawall.connect(served.url) as fabric, fabric.topic("t").subscribe() as feed:
        await fabric.topic("t").publish(1)
        await until(lambda: feed.stats.state == "slow", timeout=10)
