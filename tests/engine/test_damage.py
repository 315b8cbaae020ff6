"""Damage to the embedded engine's files is refused or reported, and never passes for less data."""

import contextlib
import random
import shutil
import sqlite3

import pytest

from seawall import StorageError
from seawall.base.records import Gap
from seawall.engine import contract as ops
from seawall.engine.embedded import journal
from seawall.engine.embedded.integrity import SyncFile
from seawall.engine.embedded.store import PAGE_BYTES
from tests.engine.driver import TOPIC
from tests.engine.test_storage import alter, crash_copy
from tests.support.waiting import until

ENTRIES = {b"m:%d" % n: b"v" * 60 for n in range(300)}


async def fill(engine):
    await engine.write(ops.ClaimCursor(b"t", b"d", 3_600_000))
    for key, value in ENTRIES.items():
        await engine.write(ops.Set(0, [key], [value]), ops.Publish(b"t", [key]))


async def assert_whole_or_reported(engine):
    assert await engine.contents() == ENTRIES
    (cursor,) = await engine.read(ops.ListCursors())
    assert (cursor.topic, cursor.name, cursor.number, cursor.head) == (b"t", b"d", 0, len(ENTRIES))
    after, messages = 0, list(ENTRIES)
    while after < len(messages):
        found = await engine.read(ops.Read(TOPIC, after, 100_000))
        if isinstance(found, StorageError):
            return
        if isinstance(found, Gap):
            assert found.after > after and "damaged" in found.reason
            after = found.after
        else:
            assert found.after <= after and found.values == messages[found.after :][: len(found.values)]
            after = found.after + len(found.values)


@pytest.mark.slow
async def test_no_flipped_bit_goes_unreported(tmp_path, open_embedded, monkeypatch):
    engine = open_embedded()
    await fill(engine)
    with monkeypatch.context() as patch:
        patch.setattr(journal, "MAP_CHECKPOINT_AFTER_US", 0)
        await until(lambda: alter(tmp_path, "SELECT count(*) FROM journal") == [(1,)])
    await engine.close()
    good, rng = (tmp_path / "data/seawall.db").read_bytes(), random.Random(1)
    headers = [page + place for page in range(PAGE_BYTES, len(good), PAGE_BYTES) for place in range(14)]
    content = [place for place, byte in enumerate(good) if byte not in b"\0v"]
    for place in headers + rng.sample(content, 300):
        damaged, folder = bytearray(good), tmp_path / str(place)
        damaged[place] ^= 1 << rng.randrange(8)
        folder.mkdir()
        (folder / "seawall.db").write_bytes(damaged)
        with contextlib.suppress(StorageError):
            engine = open_embedded(folder)
            await assert_whole_or_reported(engine)
            await engine.close()
        shutil.rmtree(folder)


@pytest.mark.parametrize(
    "statement",
    [
        "DELETE FROM records WHERE last = 300",
        "UPDATE records SET stamp = NULL WHERE last = 300",
        "UPDATE cursors SET number = 8",
        "UPDATE logs SET name = x'75'",
        "UPDATE runs SET id = 3",
        "DELETE FROM meta",
    ],
)
async def test_a_changed_row_is_refused(statement, tmp_path, open_embedded):
    engine = open_embedded()
    await fill(engine)
    await engine.close()
    alter(tmp_path, statement)
    with pytest.raises(StorageError, match=r"seawall\.db is damaged"):
        open_embedded()


async def test_a_wal_that_lost_synced_writes_is_refused_and_kept_until_the_loss_is_accepted(tmp_path, open_embedded):
    engine = open_embedded()
    await fill(engine)
    await until(lambda: SyncFile(tmp_path / "data").read() > 1)
    folder = crash_copy(tmp_path, "crash")
    wal = bytearray((folder / "seawall.db-wal").read_bytes())
    wal[wal.index(b"m:0")] ^= 1
    (folder / "seawall.db-wal").write_bytes(wal)
    for _ in range(2):
        with pytest.raises(StorageError, match=r"-wal is damaged.*delete .*seawall\.synced to accept the loss"):
            open_embedded(folder)
        assert (folder / "seawall.db-wal").read_bytes() == wal
    (folder / "seawall.synced").unlink()
    assert await open_embedded(folder).contents() == {}


async def test_closing_says_if_the_wal_is_left(tmp_path, open_embedded):
    engine = open_embedded()
    await fill(engine)
    with contextlib.closing(sqlite3.connect(tmp_path / "data/seawall.db")) as other:
        other.execute("SELECT * FROM meta").fetchall()
        with pytest.raises(StorageError, match="keep the whole folder"):
            await engine.close()
