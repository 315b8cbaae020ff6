"""The embedded engine's time stays true, and its versions and stamps in order, however fast the writes come."""

# ruff: noqa: SLF001

import time

import pytest

from seawall.engine import contract as ops
from seawall.engine.clock import MAX_STAMP_LEAD_US
from tests.engine.driver import TOPIC
from tests.engine.folders import EAGER, checkpointed, crash_copy
from tests.support.waiting import until

HOUR_US = 3600 * 10**6
SET = ops.Set(0, [b"m:k"], [b"v"])


@pytest.fixture
def stopped_time(monkeypatch):
    """The microseconds that have passed, which only the test moves. To the engine, any writes are then very fast."""
    passed_us, wall_ns, monotonic_ns = [0], time.time_ns(), time.monotonic_ns()
    monkeypatch.setattr(time, "time_ns", lambda: wall_ns + 1000 * passed_us[0])
    monkeypatch.setattr(time, "monotonic_ns", lambda: monotonic_ns + 1000 * passed_us[0])
    return passed_us


async def test_fast_sets_move_neither_the_time_nor_their_stamps(stopped_time, open_embedded):
    engine, keys = open_embedded(), [b"m:%d" % number for number in range(5000)]
    began = engine.engine.now()
    _, _, token = await engine.write(
        ops.Follow((0, b"m")), ops.Set(0, [b"brief"], [b"v"], 2), ops.Acquire(0, b"job", ops.ANY, 2)
    )
    versions = await engine.write(ops.Set(0, keys, keys), *[SET] * 5000)
    engine.engine._clock.follow_wall_clock()
    assert versions == sorted(set(versions)) and engine.engine.now() == began
    assert await engine.write(ops.Get(0, [b"brief"]), ops.Acquire(0, b"job", ops.ANY, 2)) == [[b"v"], -token]
    assert began <= (await engine.read(ops.Read((0, b"m"), 9999, 1))).stamps[-1] < began + 10
    assert len((await engine.read(ops.Snapshot((0, b"m"), 0, 10_000))).keys) == 5001


async def test_publishes_keep_their_order_across_topics_and_wait_for_the_time(stopped_time, open_embedded):
    engine, stamps, answers = open_embedded(), [], []
    began, engine.appended = engine.engine.now(), lambda log, epoch, record: stamps.extend(record.stamps)
    await engine.write(ops.FollowPatterns([b"*"]))
    await engine.write(*[ops.Publish(b"t", [b"m"]), ops.Publish(b"u", [b"m"])] * MAX_STAMP_LEAD_US)
    assert stamps == sorted(set(stamps)) and len(stamps) == 2 * MAX_STAMP_LEAD_US

    engine.engine.write([ops.Publish(b"t", [b"late"])], answers.extend)
    timer = engine.engine._timer
    await until(lambda: engine.engine._timer is not timer)
    assert not answers and engine.engine.now() == began and await engine.read(ops.Read(TOPIC, 0, 1))
    stopped_time[0] += 2 * MAX_STAMP_LEAD_US
    await until(lambda: answers)


async def test_publishes_that_nobody_receives_use_up_no_time(stopped_time, open_embedded):
    engine = open_embedded()
    await engine.write(*[ops.Publish(b"t", [b"m"]), ops.Publish(b"u", [b"m"])] * MAX_STAMP_LEAD_US)
    assert (await engine.read(ops.Read(TOPIC, MAX_STAMP_LEAD_US - 1, 1))).stamps[-1] < engine.engine.now() + 10


@pytest.mark.parametrize("tuning", [None, EAGER], ids=["replayed", "checkpointed"])
async def test_versions_that_are_far_ahead_go_on_rising_after_a_restart(tuning, tmp_path, open_embedded):
    engine = open_embedded(tuning=tuning)
    engine.engine._clock.version = engine.engine.now() + HOUR_US
    version, _ = await engine.write(SET, ops.Delete(0, SET.keys))
    if tuning:
        await checkpointed(engine)
    recovered = open_embedded(crash_copy(engine, tmp_path / "crash"))
    assert await recovered.write(SET) > version and recovered.engine.now() < version - HOUR_US // 2


async def test_a_version_that_a_power_cut_took_back_is_not_given_again(stopped_time, tmp_path, open_embedded):
    engine = open_embedded()
    engine.engine._clock.version = engine.engine.now() + HOUR_US
    await engine.write(SET)
    on_the_disk = crash_copy(engine, tmp_path / "crash")
    *_, lost = await engine.write(*[SET] * 100)
    stopped_time[0] += 1000
    assert await open_embedded(on_the_disk).write(SET) > lost
