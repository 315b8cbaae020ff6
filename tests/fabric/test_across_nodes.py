"""What is done through one node shows through the other."""

import asyncio
import signal
import subprocess

import pytest

import seawall
from seawall import Deleted, Message, Overloaded, Put, Reset, Synced, TakenOver
from tests.support.processes import SEAWALL, environment
from tests.support.raw import Raw
from tests.support.waiting import take, until


async def test_watches_expiry_positions_and_patterns(nodes, a, b):
    await a.map("m").set_many({f"k{n}": n for n in range(3000)})
    async with b.map("m").watch() as watch:
        first, *entries, last = await take(watch, 3002)
        assert (type(first), type(last)) == (Reset, Synced)
        assert {put.key: put.value for put in entries} == dict(await a.map("m").items())
        await a.map("m").set("brief", 1, ttl=0.1)
        assert [(type(event), event.key) for event in await take(watch, 2)] == [(Put, "brief"), (Deleted, "brief")]
    async with a.map("m").watch(since=last.position) as elsewhere:
        assert isinstance(await elsewhere.next(30), Reset)

    with Raw(nodes[1].port) as raw:
        raw.call("PSUBSCRIBE t.*")
        positions = [await a.topic(f"t.{n}").publish(n) for n in (1, 1, 2)]
        assert sorted(raw.reply()[2:] for _ in range(3)) == [[b"t.1", b"1"], [b"t.1", b"1"], [b"t.2", b"2"]]
    async with b.topic("t.1").subscribe(since=positions[0]) as feed:
        assert await feed.next(30) == Message(1, None, positions[1])

    await asyncio.gather(*(each.map("m").update("n", lambda n: n + 1, default=0) for each in (a, b) for _ in range(25)))
    assert await a.map("m").get("n") == 50


async def test_a_durable_receiver_moves_between_nodes_and_is_listed_and_removed_from_either(a, b):
    older = await a.topic("jobs").subscribe(durable="worker", name="older")
    await b.topic("jobs").publish_many(range(3))
    await take(older, 2)
    await older.ack()
    assert [(each.id, each.lag_events, each.connected) for each in await b.durables()] == [("worker", 1, True)]

    newer = await b.topic("jobs").subscribe(durable="worker", name="newer")
    assert (await newer.next(30)).value == 2
    with pytest.raises(TakenOver, match="newer subscription"):
        await take(older, 2)
    assert await a.remove_durable("jobs", "worker")
    with pytest.raises(TakenOver, match="removed"):
        await newer.next(30)


async def test_block_holds_the_other_nodes_writers_until_it_reads_or_its_node_dies(nodes, a, b):
    feed = await b.topic("t").subscribe(on_slow="block", max_lag=10)
    watch = await b.map("m").watch(on_slow="block", max_lag=10)
    await take(watch, 2)
    for n in range(10):
        await a.topic("t").publish(n)
    with pytest.raises(Overloaded, match="on_slow='block' is behind"):
        await a.topic("t").publish("refused", timeout=0.3)
    with pytest.raises(Overloaded, match="on_slow='block' is behind"):
        for n in range(21):
            await a.map("m").set(str(n), n, timeout=1)
    await a.topic("other").publish("not held")

    held = asyncio.gather(*(a.topic("t").publish(n) for n in range(10, 100)))
    assert [event.value for event in await take(feed, 100)] == list(range(100))
    await held
    nodes[1].kill()
    await asyncio.gather(*(a.topic("t").publish(n, timeout=30) for n in range(50)))


async def test_block_holds_a_redis_publisher_on_the_other_node_too(nodes, b):
    feed = await b.topic("t").subscribe(on_slow="block", max_lag=10)
    with Raw(nodes[0].port) as raw:
        for n in range(10):
            assert await asyncio.to_thread(raw.call, f"PUBLISH t {n}") == 0
        held = asyncio.create_task(asyncio.to_thread(raw.call, "PUBLISH t 10"))
        await until(lambda: feed.stats.state == "slow", timeout=10)
        assert not held.done()
        assert [event.value for event in await take(feed, 11)] == list(range(11))
        assert await held == 0


async def test_receivers_are_listed_from_every_node_and_a_frozen_node_is_a_slow_one(nodes, a, b):
    alerts = await a.topic(seawall.ALERTS, type=seawall.Alert).subscribe(name="alerts")
    await asyncio.gather(*(b.topic("t").subscribe(name="far") for _ in range(1200)))
    for fabric in (a, b):
        listed = await fabric.receivers()
        assert len({(each.node, each.id) for each in listed}) == 1201 and len({each.node for each in listed}) == 2

    async def next_alert():
        while (receiver := (await alerts.next(30)).value.receiver).kind != "node":
            pass
        return receiver.address, receiver.state

    nodes[1].process.send_signal(signal.SIGSTOP)
    assert await next_alert() == (f"127.0.0.1:{nodes[1].port}", "slow")
    status = subprocess.run([*SEAWALL, "status", "--url", nodes[0].url], env=environment(), capture_output=True)
    assert b"NODE" in status.stdout and b"it has sent no heartbeat" in status.stdout
    await alerts.close()  # or, with alerts unread, it would itself be slow
    nodes[1].process.send_signal(signal.SIGCONT)
    await until(lambda: none_slow(a))


async def none_slow(fabric):
    return all(receiver.state == "live" for receiver in await fabric.receivers())


@pytest.mark.parametrize("fault", [signal.SIGTERM, signal.SIGSTOP])
async def test_a_client_moves_to_the_other_node_with_its_calls_and_feeds(nodes, fault):
    url = f"{nodes[0].url},127.0.0.1:{nodes[1].port}"
    async with seawall.connect(url, dead_after=1) as fabric, fabric.topic("t").subscribe() as feed:
        mirror = await fabric.map("m").mirror()
        (here,) = {receiver.node for receiver in await fabric.receivers()}
        (node,) = [node for node in nodes if f"node:{here}".encode() in ask_info(node)]
        for n in range(40):
            if n == 20:
                node.process.send_signal(fault)
            assert await fabric.map("m").incr("n") == n + 1
            await fabric.topic("t").publish(n)
        node.process.send_signal(signal.SIGCONT)
        assert [event.value for event in await take(feed, 40)] == list(range(40))
        await until(lambda: dict(mirror) == {"n": 40} and not mirror.stale)


def ask_info(node):
    with Raw(node.port) as raw:
        return raw.call("INFO")
