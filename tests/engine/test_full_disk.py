"""The embedded engine on a disk that is small, or that something else fills."""

import contextlib
import sqlite3
from types import SimpleNamespace

import pytest

from seawall import Full
from seawall.base.limits import MIB
from seawall.engine import contract as ops
from seawall.engine.embedded import disk, store
from tests.engine.driver import TOPIC
from tests.support.waiting import until


class SmallDisk:
    """Counts the data folder and its reserve against a size, and fails commits past that."""

    def __init__(self, folder, size):
        self.folder, self.size, self.reserve = folder, size, None

    @property
    def free(self):
        used = self.reserve.reserve if self.reserve and not self.reserve.full else 0
        for path in self.folder.iterdir():
            with contextlib.suppress(FileNotFoundError):
                used += path.stat().st_size
        return max(0, self.size - used)

    def fill(self):
        self.size -= self.free

    def shrink(self, size):
        self.size -= min(size, self.free)


@pytest.fixture
def small_disk(tmp_path, monkeypatch):
    small, commit, start = SmallDisk(tmp_path / "data", 40 * MIB), store.Store.commit, store.Store.start_run

    def commit_if_room(self):
        if not small.free:
            error = sqlite3.OperationalError("database or disk is full")
            error.sqlite_errorname = "SQLITE_FULL"
            raise error
        commit(self)

    def start_run(self, appended):
        small.reserve = self.disk
        start(self, appended)

    monkeypatch.setattr(store.Store, "commit", commit_if_room)
    monkeypatch.setattr(store.Store, "start_run", start_run)
    monkeypatch.setattr(disk.shutil, "disk_usage", lambda folder: SimpleNamespace(free=small.free))
    return small


async def accepted(engine):
    return not isinstance(await engine.write(ops.Set(0, [b"k"], [bytes(50_000)])), Full)


async def test_history_never_fills_a_small_disk(small_disk, open_embedded):
    engine = open_embedded()
    await engine.write(ops.ClaimCursor(b"t", b"d", 60_000))
    for _ in range(150):
        assert isinstance(await engine.write(ops.Publish(b"t", [bytes(MIB)])), bytes)


async def test_history_gives_way_when_something_else_fills_the_disk(small_disk, open_embedded):
    engine = open_embedded()
    await engine.write(ops.Follow(TOPIC))
    for _ in range(80):
        await engine.write(ops.Publish(b"t", [bytes(100_000)]))
    small_disk.fill()
    await until(lambda: engine.starts.get(TOPIC))
    await until(lambda: accepted(engine))


@pytest.mark.slow
async def test_deletes_work_on_a_disk_that_maps_filled_and_make_room(small_disk, open_embedded):
    engine, keys = open_embedded(), [b"%d" % n for n in range(1000)]
    results = [await engine.write(ops.Set(0, [key], [bytes(50_000)])) for key in keys]
    assert isinstance(results[-1], Full)
    assert await engine.write(ops.Delete(0, keys)) == sum(isinstance(result, int) for result in results)
    await until(lambda: accepted(engine))


async def test_expiry_reaches_watchers_on_a_full_disk(small_disk, open_embedded):
    engine = open_embedded()
    await engine.write(ops.Follow((0, b"m")), ops.Set(0, [b"m:k"], [b"v"], ttl=1))
    small_disk.fill()
    await until(lambda: (2, b"k", None) in engine.heard[0, b"m"])


async def test_watchers_are_told_if_expiry_cannot_be_logged(small_disk, open_embedded):
    engine, broken = open_embedded(), {}
    engine.broken = broken.__setitem__
    await engine.write(ops.Follow((0, b"m")), ops.Follow((0, b"other")), ops.Set(0, [b"m:k"], [b"v"], ttl=1))
    small_disk.size = 0
    await until(lambda: broken)
    assert list(broken) == [(0, b"m")] and "disk is full" in broken[0, b"m"]


@pytest.mark.slow
async def test_cached_results_give_way_before_a_spool_or_a_write_does(small_disk, open_embedded):
    engine = open_embedded()
    await engine.write(ops.ClaimCursor(b"t", b"d", 60_000))
    for _ in range(20):
        await engine.write(ops.Publish(b"t", [bytes(100_000)]))
    for number in range(160):
        await engine.write(ops.Set(0, [b"__seawall__:cached:%d" % number], [bytes(100_000)]))
    await until(lambda: engine.engine.describe()["evicted_keys"] or small_disk.shrink(100_000))
    await until(lambda: accepted(engine))
    assert len(await engine.messages()) == 20


@pytest.mark.slow
async def test_leases_and_alerts_work_on_a_disk_that_maps_filled(small_disk, open_embedded):
    engine, job = open_embedded(), b"__seawall__:every:nightly"
    for number in range(1000):
        result = await engine.write(ops.Set(0, [b"%d" % number], [bytes(50_000)]))
    assert isinstance(result, Full)
    token = await engine.write(ops.Acquire(0, job, ops.ANY, 60_000))
    assert (await engine.write(ops.Renew(0, job, token, 0, b"ran at noon"))).done
    assert (await engine.write(ops.Publish(b"__seawall__:alerts", [b"{}"]))).endswith(b"-1")
