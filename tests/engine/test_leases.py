"""The contract for leases and for the reads of caches, on every engine."""

from seawall.engine import contract as ops
from tests.support.waiting import until

HOUR = 3_600_000


async def test_a_lease_has_one_holder_and_fences_what_it_stores(engine):
    version = await engine.write(ops.Set(3, [b"k"], [b"old"]))
    assert await engine.write(ops.Acquire(3, b"k", ops.ABSENT, HOUR)) == 0
    token = await engine.write(ops.Acquire(3, b"k", version, HOUR))
    assert await engine.write(ops.Acquire(3, b"k", version, HOUR)) == -token < 0
    assert await engine.write(ops.Renew(3, b"k", token + 1, 0, b"forged")) == (0, 0)
    assert await engine.write(ops.Renew(3, b"k", token, 2 * HOUR)) == (1, 0)
    lease = await engine.read(ops.Inspect(ops.LEASES + 3, b"k", False))
    assert lease.version == token and lease.ttl > HOUR
    assert [await engine.contents(3), await engine.read(ops.Count(3))] == [{b"k": b"old"}, 1]

    assert await engine.write(ops.Renew(3, b"k", token, 0, b"new", HOUR)) == (1, token)
    assert await engine.write(ops.Renew(3, b"k", token, 0, b"late")) == (0, 0)
    (entry, absent), size = await engine.read(ops.Fetch(3, [b"k", b"none"]), ops.Measure(3, b"k"))
    assert (entry.value, absent, size) == (b"new", None, 3) and 0 < entry.ttl <= HOUR


async def test_a_lease_that_runs_out_or_is_revoked_stores_nothing_and_the_next_has_a_higher_token(engine):
    first = await engine.write(ops.Acquire(0, b"k", ops.ABSENT, 5))

    async def acquired():
        return max(0, await engine.write(ops.Acquire(0, b"k", ops.ABSENT, HOUR)))

    second = await until(acquired)
    assert second > first and not await acquired()
    assert await engine.write(ops.Revoke(0, b"k")) == (0, second)
    assert await engine.write(*(ops.Renew(0, b"k", token, 0, b"late") for token in (first, second))) == [(0, 0)] * 2
    assert await acquired() > second and await engine.contents() == {}


async def test_a_lease_outlasts_a_restart(open_embedded):
    engine = open_embedded()
    token = await engine.write(ops.Acquire(15, b"k", ops.ABSENT, HOUR))
    await engine.close()
    assert await open_embedded().write(ops.Acquire(15, b"k", ops.ABSENT, HOUR)) == -token


async def test_what_is_said_to_be_heard_includes_expiries(engine):
    await engine.write(ops.Follow(log := (0, b"m")))
    await engine.write(ops.Set(0, [b"m:k"], [b"v"], 1))
    expired_at = engine.engine.now() + 2000
    await until(lambda: engine.engine.heard_until(0.05) > expired_at)
    assert engine.heard[log] == [(1, b"k", b"v"), (2, b"k", None)]
