"""How long an engine keeps its logs."""

from seawall.engine import contract as ops
from seawall.wire.names import parse_position
from seawall.wire.records import Gap
from tests.engine.driver import TOPIC
from tests.support.waiting import until

KB = bytes(1024 - 64)


async def publish(engine, count, topic=b"t"):
    for _ in range(count):
        position = await engine.write(ops.Append(topic, [KB]))
    return parse_position(position)


async def test_history_is_bounded_by_bytes_and_a_read_before_it_is_a_gap(open_engine):
    engine = await open_engine(history_bytes=10 * 1024)
    await engine.write(ops.Follow(TOPIC))
    await publish(engine, 50)
    await until(lambda: engine.floors.get(TOPIC) == 40)
    assert list(await engine.messages()) == list(range(41, 51))
    gap = await engine.read(ops.Read(TOPIC, 3, 1))
    assert isinstance(gap, Gap) and gap.after == 40


async def test_a_pin_keeps_the_spool_and_moving_it_cleans_up(open_engine):
    engine = await open_engine(history_bytes=1024)
    await engine.write(ops.Follow(TOPIC))
    engine.engine.pin(TOPIC, 20)
    await publish(engine, 50)
    await until(lambda: engine.floors.get(TOPIC) == 20)
    engine.engine.pin(TOPIC, 50)
    await until(lambda: engine.floors[TOPIC] == 49)


async def test_a_pin_lasts_the_spools_age_and_a_stored_cursor_its_own(open_engine):
    engine = await open_engine(history_age=0.05, spool_age=0.1)
    cursor, _ = await engine.write(ops.ClaimCursor(b"t", b"d", 60_000), ops.Follow(TOPIC))
    engine.engine.pin(TOPIC, 0)
    await publish(engine, 10)
    await engine.write(ops.SaveCursor(b"t", b"d", cursor.claim, 6))
    await until(lambda: engine.floors.get(TOPIC) == 6)
    await engine.write(ops.ClaimCursor(b"t", b"d", 50))
    await until(lambda: engine.floors[TOPIC] == 10)
    assert await engine.read(ops.ListCursors()) == []


async def test_at_the_cap_the_largest_log_is_trimmed_whatever_pins_it_and_no_write_is_refused(open_engine):
    engine = await open_engine(log_bytes=100 * 1024)
    await engine.write(ops.Follow(TOPIC), ops.ClaimCursor(b"t", b"d", 60_000))
    engine.engine.pin(TOPIC, 0)
    await publish(engine, 10, b"small")
    assert (await publish(engine, 500))[1] == 500
    await until(lambda: engine.engine.describe()["log_bytes"] <= 116 * 1024)  # the small one may be on another shard
    await until(lambda: engine.floors.get(TOPIC, 0) >= 400)
    assert len(await engine.messages((ops.TOPICS, b"small"))) == 10


async def test_an_idle_topic_is_forgotten_and_a_followed_one_keeps_its_positions(open_embedded):
    engine = open_embedded(history_age=0.05)
    await engine.write(ops.Follow(TOPIC), ops.Follow((0, b"m")))
    followed, idle = await publish(engine, 3), await publish(engine, 3, b"idle")
    await engine.write(ops.Set(0, [b"m:k"], [b"v"]))
    engine.engine.release((0, b"m"))
    await until(lambda: (engine.engine.describe()["logs"], engine.engine.describe()["log_bytes"]) == (1, 0))
    await engine.close()
    engine = open_embedded()
    assert await engine.read(ops.Locate(TOPIC, *followed))
    await publish(engine, 5, b"idle")
    assert await engine.read(ops.Locate((ops.TOPICS, b"idle"), *idle)) is None
    assert (await publish(engine, 1))[1] == 4
