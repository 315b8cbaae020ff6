"""A write that was refused, and is sent again, is not applied after its client's later writes."""

import pytest

from seawall import Full, Invalid, Overloaded
from seawall.engine import contract as ops
from tests.engine.folders import EAGER, checkpointed, failing_commits


def once(request, op, start=1, client=b"client"):
    return ops.Once(client, request, start, op)


def put(*keys, db=0):
    return ops.Set(db, list(keys), [b"v"] * len(keys))


PUT, DELETE = once(1, put(b"m:k")), once(2, ops.Delete(0, [b"m:k"]))


@pytest.mark.parametrize(
    ("earlier", "later"),
    [
        (put(b"m:k"), ops.Delete(0, [b"m:k"])),
        (put(b"m:k", b"m:k"), ops.Delete(0, [b"m:j", b"m:k"])),
        (put(b"k", b"k"), ops.Delete(0, [b"k"])),
        (ops.Swap(0, b"m:k", b"v", ops.ANY), ops.Increment(0, b"m:k", 1)),
        (ops.Publish(b"t", [b"a"]), ops.Publish(b"t", [b"b"])),
    ],
)
async def test_a_write_that_never_reached_the_engine_is_refused_after_a_later_one(engine, earlier, later):
    first_result = await engine.write(once(2, later))
    contents = await engine.contents()
    refusal, repeated = await engine.write(once(1, earlier), once(2, later))
    assert isinstance(refusal, Overloaded) and repeated == first_result
    assert await engine.contents() == contents


async def test_the_order_is_kept_within_one_batch(engine):
    assert isinstance((await engine.write(DELETE, PUT))[1], Overloaded)


async def test_a_write_may_be_passed_by_other_clients_and_by_writes_elsewhere(engine):
    others = [put(b"map%d:k" % n) for n in range(300)]  # some share its partition
    others += put(b"m:k", db=1), ops.Publish(b"m", [b"a"]), ops.Acquire(0, b"m:k", 0, 1000), put(b"m:k", b"n:k")
    await engine.write(*(once(n, op) for n, op in enumerate(others, 2)), once(2, put(b"m:k"), client=b"other"))
    assert isinstance(await engine.write(PUT), int)


async def test_a_refused_write_is_tried_again_if_nothing_passed_it(engine):
    await engine.write(put(b"m:k"))
    increment = once(1, ops.Increment(0, b"m:k", 1))
    assert isinstance(await engine.write(increment), Invalid)
    await engine.write(ops.Delete(0, [b"m:k"]))
    assert await engine.write(increment) == 1


async def test_the_order_is_kept_when_older_results_are_dropped(engine):
    await engine.write(*(once(n, put(b"m:k")) for n in range(1, 50)), once(51, ops.Delete(0, [b"m:k"])))
    await engine.write(once(52, ops.Revoke(0, b"m:k"), start=50))
    assert isinstance(await engine.write(once(50, put(b"m:k"), start=50)), Overloaded)


@pytest.mark.parametrize("replayed", [True, False])
async def test_the_order_is_kept_across_a_restart(open_embedded, replayed):
    engine = open_embedded(tuning=None if replayed else EAGER)
    await engine.write(DELETE)
    if not replayed:
        await checkpointed(engine)
    await engine.close()
    assert isinstance(await open_embedded().write(PUT), Overloaded)


async def fail_to_commit(engine, op, monkeypatch):
    with failing_commits(monkeypatch):
        assert isinstance(await engine.write(op), Full)


async def test_a_set_whose_commit_failed_is_not_applied_after_a_later_delete(open_embedded, monkeypatch):
    engine = open_embedded()
    await fail_to_commit(engine, PUT, monkeypatch)
    assert await engine.write(DELETE) == 0
    assert isinstance(await engine.write(PUT), Overloaded)


async def test_a_write_whose_commit_failed_passes_nothing(open_embedded, monkeypatch):
    engine = open_embedded()
    await fail_to_commit(engine, DELETE, monkeypatch)
    version, deleted = await engine.write(PUT, DELETE)
    assert isinstance(version, int) and deleted == 1
