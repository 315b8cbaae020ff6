"""Two engines on one fabric."""

import asyncio
import random

import pytest

from seawall.base.names import parse_position
from seawall.engine import contract as ops
from seawall.engine.valkey.partitions import PARTITIONS, Partition
from seawall.engine.valkey.routing.channels import Channels
from seawall.engine.valkey.tailing import maintenance
from tests.engine.driver import TOPIC
from tests.support.waiting import until

MAP = (0, b"m")


@pytest.fixture
async def pair(open_valkey, cluster_url):
    return await open_valkey(cluster_url), await open_valkey(cluster_url)


@pytest.fixture
def no_announcements(monkeypatch):
    """As if each writer died just after its WAIT."""
    monkeypatch.setattr(Channels, "publish", lambda self, messages: None)


def values(heard):
    return [value for _, _, value in heard]


def test_partitions_have_slots_of_their_own_that_even_shards_share_evenly():
    slots = [Partition(index, "seawall").slot for index in range(PARTITIONS)]
    assert [sum(slot * 3 // 16384 == shard for slot in slots) for shard in range(3)] == [21, 22, 21]
    assert Partition(63, "seawall").prefix == b"seawall:{63.218}:"  # stored data is found by these


async def test_both_hear_the_same_order_whoever_wrote(pair):
    for engine in pair:
        await engine.write(ops.Follow(TOPIC))

    async def publish(engine, name, rng):
        for n in range(150):
            await engine.write(ops.Publish(b"t", [b"%b%d" % (name, n) + bytes(rng.choice([0, 0, 0, 100_000]))]))

    await asyncio.gather(*(publish(pair[n % 2], b"%d:" % n, random.Random(n)) for n in range(4)))
    await until(lambda: all(len(engine.heard[TOPIC]) >= 600 for engine in pair))
    assert pair[0].heard[TOPIC] == pair[1].heard[TOPIC] == [(n, None, v) for n, v in (await pair[0].messages()).items()]


async def test_what_was_never_announced_is_found_by_topics_maps_and_patterns(pair, no_announcements):
    writer, reader = pair
    await writer.write(ops.Publish(b"p.old", [b"before"]))
    await reader.write(ops.Follow(TOPIC), ops.Follow(MAP), ops.FollowPatterns([b"p.*"]))
    for topic in (b"t", b"p.old", b"p.new", b"unmatched"):
        await writer.write(ops.Publish(topic, [b"1"]), ops.Publish(topic, [b"2"]), ops.Increment(0, b"m:k", 1))
    await until(lambda: sum(map(len, reader.heard.values())) == 10)
    assert {log[1]: values(heard) for log, heard in reader.heard.items()} == {
        **{topic: [b"1", b"2"] for topic in (b"t", b"p.old", b"p.new")},
        b"m": [b"1", b"2", b"3", b"4"],
    }


async def test_following_by_name_skips_nothing_that_a_pattern_is_owed(pair, no_announcements):
    writer, reader = pair
    await reader.write(ops.FollowPatterns([b"*"]))
    await writer.write(ops.Publish(b"t", [b"owed"]))
    assert (await reader.write(ops.Follow(TOPIC))).head == 1
    assert values(reader.heard[TOPIC]) == [b"owed"]


async def test_a_watcher_that_moves_to_a_node_that_is_behind_is_not_taken_back_in_time(pair, no_announcements):
    writer, reader = pair
    extent, _ = [await engine.write(ops.Follow(MAP)) for engine in pair]
    for _ in range(2):
        await writer.write(*(ops.Increment(0, b"m:%d" % key, 1) for key in range(10)))
    assert await reader.read(ops.Locate(MAP, extent.epoch, 20)) is None
    assert len(reader.heard[MAP]) == 20
    assert (await reader.read(ops.Snapshot(MAP, 0, 1000))).values == [b"2"] * 10


async def test_a_position_from_another_node_is_heard_by_the_time_it_is_located(pair, no_announcements):
    writer, reader = pair
    await reader.write(ops.Follow(TOPIC))
    position = parse_position(await writer.write(ops.Publish(b"t", [b"a"])))
    assert await reader.read(ops.Locate(TOPIC, *position))
    assert values(reader.heard[TOPIC]) == [b"a"]


async def test_a_snapshot_waits_for_the_changes_that_it_leaves_out(pair, no_announcements):
    writer, reader = pair
    await writer.write(ops.Set(0, [b"m:old", b"m:changed"], [b"1", b"1"]))
    await reader.write(ops.Follow(MAP))
    await writer.write(ops.Set(0, [b"m:changed"], [b"2"]))
    page = await reader.read(ops.Snapshot(MAP, 0, 100))
    seen = dict(zip(page.keys, page.values, strict=True)) | {key: value for _, key, value in reader.heard[MAP]}
    assert (page.cursor, seen) == (0, {b"old": b"1", b"changed": b"2"})


async def test_a_request_sent_through_both_nodes_is_applied_once(pair):
    def batch(request):
        return ops.Once(b"client", request, 1, ops.Increment(0, b"n", 1))

    results = await asyncio.gather(*(engine.write(batch(n)) for n in range(1, 101) for engine in pair))
    assert results == [n for n in range(1, 101) for _ in pair]


async def test_a_node_takes_in_only_what_it_follows_and_a_map_is_logged_only_while_followed(pair, shared_cluster):
    writer, reader = pair
    primaries = [shared_cluster.primary_of(slot) for slot in (0, 8000, 16000)]

    def bytes_sent():
        stats = [primary.info("stats") for primary in primaries]
        return sum(int(each["total_net_output_bytes"]) - int(each["total_net_repl_output_bytes"]) for each in stats)

    await reader.write(ops.Follow(TOPIC), ops.Follow(MAP))
    reader.engine.release(MAP)
    await reader.write(ops.Count(0))  # behind the release, in every partition
    before, big = bytes_sent(), bytes(50_000)
    for n in range(200):
        await writer.write(ops.Publish(b"other", [big]), ops.Set(0, [b"m:%d" % n], [big]))
    assert bytes_sent() - before < 100 * len(big)
    assert writer.engine.describe()["log_bytes"] == 200 * (len(big) + 64) + 4500
    assert not reader.heard


async def test_keys_expire_for_followers_when_the_node_that_wrote_them_has_gone(pair):
    writer, reader = pair
    await reader.write(ops.Follow(MAP))
    await writer.write(ops.Set(0, [b"m:%d" % n for n in range(3000)], [b"1"] * 3000, ttl=300))
    await writer.close()
    await until(lambda: values(reader.heard[MAP]).count(None) == 3000)
    assert await reader.read(ops.Count(0)) == 0


async def test_a_node_that_falls_behind_the_log_is_told_so(open_valkey, cluster_url, no_announcements, monkeypatch):
    reader, writer = await open_valkey(cluster_url, log_bytes=4096), await open_valkey(cluster_url)
    await reader.write(ops.Follow(TOPIC))
    with monkeypatch.context() as deaf:
        deaf.setattr("seawall.engine.valkey.tailing.repair.Repair._pump", lambda self, partition: None)
        for _ in range(20):
            await writer.write(ops.Publish(b"t", [bytes(1000)]))
        await until(lambda: writer.engine.describe()["log_bytes"] <= 4096)
        await until(lambda: reader.engine.health().lag > 0.1)
    assert await until(lambda: reader.breaks) == [(TOPIC, "the node fell behind what Valkey's log holds")]
    assert not reader.heard


async def test_a_node_whose_lease_ran_out_gives_up_what_it_followed(open_valkey, cluster_url, monkeypatch):
    other = await open_valkey(cluster_url)
    with monkeypatch.context() as brief:
        brief.setattr(maintenance, "LEASE_US", 1000)
        lapsed = await open_valkey(cluster_url)
    await lapsed.write(ops.Follow(MAP))
    await other.write(ops.FollowPatterns([]))  # renews its leases, which drops those that have run out
    assert await until(lambda: lapsed.breaks) == [(MAP, maintenance.LAPSED)]


@pytest.mark.slow
async def test_nothing_is_left_of_what_has_gone_and_other_keys_are_never_touched(valkey, open_valkey):
    valkey.call("CONFIG", "SET", "appendonly", "yes")
    valkey.call("SET", "theirs", "1")
    engine = await open_valkey(valkey.url, copies=1, history_age=0.05)
    await engine.write(ops.Follow(TOPIC), ops.Follow(MAP), ops.ClaimCursor(b"t", b"d", 50))
    await engine.write(ops.Publish(b"t", [b"a"]), ops.Set(0, [b"m:a", b"b"], [b"1"] * 2, ttl=60_000))
    await until(lambda: valkey.call("KEYS", "seawall:*:expired"))
    await engine.write(ops.Clear(None), ops.DropCursor(b"t", b"d"))
    for log in (TOPIC, MAP):
        engine.engine.release(log)

    def kinds():
        return {key.partition(b"}:")[2].partition(b":")[0] for key in valkey.call("KEYS", "seawall:*")}

    await until(lambda: kinds() == {b"state", b"nodes", b"fabric", b"receipts", b"eras"})
    assert [key for key in valkey.call("KEYS", "*") if not key.startswith(b"seawall:{")] == [b"theirs"]
