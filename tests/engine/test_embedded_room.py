"""What gives way on the embedded engine when memory or the logs' cap runs out."""

import logging
import random

import pytest

from seawall import ALERTS, Full
from seawall.base.names import parse_position
from seawall.engine import contract as ops
from tests.engine.driver import TOPIC
from tests.engine.folders import crash_copy
from tests.support.waiting import until

KB = bytes(1024 - 64)
CACHED = b"__seawall__:cached:"


async def cache(engine, name, value=bytes(10_000), db=0):
    """Stores a result as a cached function does, under its lease."""
    token = await engine.write(ops.Acquire(db, CACHED + name, ops.ANY, 60_000))
    result = await engine.write(ops.Renew(db, CACHED + name, token, 0, value, 3_600_000))
    await engine.write(ops.Renew(db, CACHED + name, token, 0))
    return result


async def settled(engine):
    """The engine's figures, once it is within its limits."""

    def within():
        figures = engine.engine.describe()
        return figures["used_memory"] <= figures["maxmemory"] and figures["log_bytes"] <= figures["log_cap"]

    await until(within)
    return engine.engine.describe()


async def test_cached_results_give_way_the_least_recently_used_first(open_embedded):
    engine = open_embedded(max_memory=200_000)
    await engine.write(ops.Follow((0, b"__seawall__")), ops.Set(0, [b"users:ann"], [b"kept"]))
    for number in range(100):
        assert (await cache(engine, b"%d" % number, db=number % 2)).done
        assert await engine.read(ops.Inspect(0, CACHED + b"0"))
    figures = await settled(engine)
    kept = {int(key.removeprefix(CACHED)) for db in (0, 1) for key in await engine.contents(db) if CACHED in key}
    assert 15 <= len(kept) <= 19 and kept == {0, *range(101 - len(kept), 100)}
    assert figures["evicted_keys"] == 100 - len(kept) and figures["refused_full"] == 0
    deleted = {key for _, key, value in engine.heard[0, b"__seawall__"] if value is None}
    assert deleted == {b"cached:%d" % number for number in range(0, 100, 2) if number not in kept}
    assert await engine.read(ops.Get(0, [b"users:ann"])) == [b"kept"]


async def test_ordinary_entries_push_out_cached_results_before_any_write_is_refused(open_embedded):
    engine = open_embedded(max_memory=200_000)
    for number in range(19):
        await cache(engine, b"%d" % number)
    results = [await engine.write(ops.Set(0, [b"m:%d" % number], [bytes(10_000)])) for number in range(21)]
    assert [isinstance(result, Full) for result in results] == [False] * 20 + [True]
    await until(lambda: engine.engine.describe()["evicted_keys"] == 19)
    assert isinstance(await cache(engine, b"more"), Full)


async def test_cached_results_from_before_a_restart_give_way_too(open_embedded):
    engine = open_embedded()
    for number in (3, 1, 2, 0):
        await cache(engine, b"%d" % number)
    await engine.close()
    engine = open_embedded(max_memory=25_000)
    await settled(engine)
    assert set(await engine.contents()) == {CACHED + b"2", CACHED + b"0"}


async def test_a_cached_result_too_large_to_keep_evicts_nothing(open_embedded):
    engine = open_embedded(max_memory=100_000)
    await cache(engine, b"small")
    assert "max_memory" in str(await cache(engine, b"large", bytes(100_000)))
    assert list(await engine.contents()) == [CACHED + b"small"]


@pytest.mark.parametrize("seed", range(3))
async def test_the_size_of_cached_results_stays_exact(seed, open_embedded):
    rng, engine = random.Random(seed), open_embedded(max_memory=50_000)
    for _ in range(300):
        keys = [CACHED + b"%d" % rng.randrange(30) for _ in range(3)]
        choices = [ops.Set(0, keys, [bytes(rng.randrange(4000))] * 3), ops.Delete(0, keys), ops.Expire(0, keys[0], 1)]
        results = await engine.write(*rng.choices([*choices, ops.Clear(0)], [20, 5, 3, 1], k=3))
        assert not any(isinstance(result, Full) for result in results)
    await engine.write(ops.Set(0, [b"big"], [bytes(50_000)]))
    assert isinstance(await engine.write(ops.Set(0, [b"k"], [b"v"])), Full)
    await engine.write(ops.Set(0, [b"big"], [bytes(49_000)]))
    assert not isinstance(await engine.write(ops.Set(0, [b"k"], [b"v"])), Full)


async def test_idle_topics_give_way_and_never_cost_a_write(open_embedded):
    engine = open_embedded(max_memory=150_000)
    await engine.write(ops.Follow(TOPIC), ops.ClaimCursor(b"durable", b"d", 60_000))
    wanted = {name: await engine.write(ops.Publish(name, [b"m"])) for name in (b"t", b"durable", ALERTS.encode())}
    first = await engine.write(ops.Publish(b"first", [b"m"]))
    for turn in range(30):
        heard = [(ops.TOPICS, b"reply.%d.%d" % (turn, number)) for number in range(50)]
        published = [ops.Publish(b"task.%d.%d" % (turn, number), [b"m"]) for number in range(100)]
        results = await engine.write(*map(ops.Follow, heard), *published, ops.Set(0, [b"m:%d" % turn], [b"v"]))
        assert not any(isinstance(result, Full) for result in results)
        for log in heard:
            engine.engine.release(log)
    figures = await settled(engine)
    assert figures["evicted_topics"] == 4504 - figures["logs"] > 4000
    assert await engine.read(ops.Locate((ops.TOPICS, b"first"), *parse_position(first))) is None
    assert await engine.messages((ops.TOPICS, b"task.29.99")) == {1: b"m"}
    for name, position in wanted.items():
        assert await engine.read(ops.Locate((ops.TOPICS, name), *parse_position(position)))
    await until(lambda: engine.engine.describe()["log_bytes"] < 500 * 65)


async def test_a_crash_while_topics_are_evicted_never_revives_a_position_that_would_skip(tmp_path, open_embedded):
    engine, positions = open_embedded(max_memory=1), []
    for turn in range(4):
        positions.append(parse_position(await engine.write(ops.Publish(b"t", [bytes(300_000)] * 8))))
        await engine.write(*[ops.Publish(b"%d.%d" % (turn, number), [b"m"]) for number in range(101)])
        await until(lambda turn=turn: engine.engine.describe()["evicted_topics"] == 102 * turn + 2)
        recovered = open_embedded(crash_copy(engine, tmp_path / f"crash{turn}"))
        for earlier in positions[:-1]:
            assert await recovered.read(ops.Locate(TOPIC, *earlier)) is None
        await recovered.close()


async def test_leases_jobs_acknowledgements_and_alerts_work_in_a_full_node(open_embedded, caplog):
    engine, job = open_embedded(max_memory=10_000), b"__seawall__:every:nightly"
    await engine.write(ops.Set(0, [b"big"], [bytes(5_000_000)]))
    with caplog.at_level(logging.WARNING):
        assert isinstance(await engine.write(ops.Set(0, [b"k"], [b"v"])), Full)
    assert "the node is full" in caplog.text and "max_memory" in caplog.text
    token, cursor = await engine.write(ops.Acquire(0, job, ops.ANY, 60_000), ops.ClaimCursor(b"t", b"d", 60_000))
    assert (await engine.write(ops.Renew(0, job, token, 0, b"ran at noon"))).done
    assert await engine.write(ops.SaveCursor(b"t", b"d", cursor.claim, 0)) == 1
    assert (await engine.write(ops.Publish(ALERTS.encode(), [b"{}"]))).endswith(b"-1")
    assert engine.engine.describe()["refused_full"] == 1


async def test_leases_pass_the_limit_only_by_their_reserve(open_embedded):
    engine = open_embedded(max_memory=10_000)
    await engine.write(ops.Set(0, [b"big"], [bytes(10_000)]))
    results = await engine.write(*[ops.Acquire(0, b"%050000d" % number, ops.ANY, 60_000) for number in range(200)])
    assert 80 < sum(isinstance(result, int) for result in results) < 90 and isinstance(results[-1], Full)


@pytest.mark.parametrize("waiting", ["durable", "connected"])
async def test_unread_messages_outlive_history_that_nobody_waits_for(waiting, open_embedded):
    engine = open_embedded(log_bytes=400 * 1024)
    if waiting == "durable":
        await engine.write(ops.ClaimCursor(b"t", b"d", 60_000))
    else:
        await engine.write(ops.Follow(TOPIC))
        engine.engine.pin(TOPIC, 0)
    for _ in range(30):
        await engine.write(ops.Publish(b"t", [KB] * 10))
    for number in range(200):
        await engine.write(ops.Publish(b"busy.%d" % (number % 16), [KB] * 10))
    figures = await settled(engine)
    assert len(await engine.messages()) == 300
    assert figures["evicted_history_events"] >= 1900 and figures["evicted_spool_events"] == 0


async def test_acknowledged_messages_go_before_another_receivers_unread_ones(open_embedded, caplog):
    engine = open_embedded(log_bytes=100 * 1024)
    read, _ = await engine.write(ops.ClaimCursor(b"read", b"d", 60_000), ops.ClaimCursor(b"t", b"d", 60_000))
    for name in [b"read"] * 20 + [b"t"] * 90:
        await engine.write(ops.Publish(name, [KB]))
    lost = (await settled(engine))["evicted_spool_events"]
    assert lost >= 10 and "receivers of 't' lose unread events: raise log_bytes" in caplog.text
    await engine.write(ops.SaveCursor(b"read", b"d", read.claim, 20))
    for _ in range(15):
        await engine.write(ops.Publish(b"t", [KB]))
    assert (await settled(engine))["evicted_spool_events"] == lost
