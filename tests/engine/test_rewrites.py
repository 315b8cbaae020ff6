"""`Append` and `IncrementFloat`: what watchers hear, and what a full engine does."""

import seawall
from seawall.base.limits import MIB
from seawall.engine import contract as ops
from tests.support.waiting import until

MAP = 0, b"m"


async def test_watchers_hear_each_whole_new_value(engine):
    await engine.write(ops.Follow(MAP))
    batch = ops.Append(0, b"m:k", b"1"), ops.Append(0, b"m:k", b"0"), ops.IncrementFloat(0, b"m:k", b"0.5")
    assert await engine.write(*batch) == [1, 2, b"10.5"]
    await until(lambda: len(engine.heard[MAP]) == 3)
    assert [event[1:] for event in engine.heard[MAP]] == [(b"k", b"1"), (b"k", b"10"), (b"k", b"10.5")]


async def test_small_appends_to_a_large_watched_value_cannot_log_without_bound(engine):
    await engine.write(ops.Set(0, [b"m:k"], [bytes(8 * MIB - 100)]))
    await engine.write(ops.Follow(MAP))
    results = await engine.write(*[ops.Append(0, b"m:k", b"x")] * 18, timeout=60)
    assert [type(result) for result in results] == [int] * 16 + [seawall.Overloaded] * 2
    assert await engine.write(ops.Append(0, b"m:k", b"x"), timeout=60) == results[15] + 1


async def test_a_full_node_refuses_both(open_embedded):
    engine = open_embedded(max_memory=MIB)
    await engine.write(ops.Set(0, [b"n", b"large"], [b"1", bytes(MIB)]))
    results = await engine.write(ops.Append(0, b"n", b"0"), ops.IncrementFloat(0, b"n", b"1e99"), ops.Get(0, [b"n"]))
    assert [*map(type, results[:2]), results[2]] == [seawall.Full, seawall.Full, [b"1"]]
