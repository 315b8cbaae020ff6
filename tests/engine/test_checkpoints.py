"""The checkpoint thread must not give SQLite's WAL-reset bug its chance.

That bug needs a checkpoint that begins on a wholly copied WAL while another connection may commit. These tests read the
WAL's index, whose layout SQLite documents, as each checkpoint begins.
"""

import contextlib
import os
import sqlite3
import struct
import threading

import pytest

from seawall.engine.embedded import syncer
from seawall.engine.embedded.store import Store
from tests.support.waiting import wait_until

FRAMES_AT, COPIED_AT = 16, 96


class Observed:
    """The checkpoint thread's connection. It notes each checkpoint that a commit could race with."""

    def __init__(self, db, index, writing):
        self.db, self.index, self.writing = db, index, writing
        self.checkpoints = self.races = self.commits_to_fail = 0

    def execute(self, statement):
        if "wal_checkpoint" in statement:
            header = os.pread(self.index, 100, 0)
            frames, copied = (struct.unpack_from("I", header, at) for at in (FRAMES_AT, COPIED_AT))
            self.checkpoints += 1
            self.races += frames == copied and not self.writing.locked()
        if statement.startswith("UPDATE") and self.commits_to_fail:
            self.commits_to_fail -= 1
            raise sqlite3.OperationalError("database or disk is full")
        return self.db.execute(statement)

    def close(self):
        self.db.close()


@pytest.mark.parametrize("failures", [0, 2])
def test_no_checkpoint_begins_on_a_copied_wal_while_commits_may_run(failures, tmp_path, monkeypatch):
    store, writing, finished = Store(tmp_path), threading.Lock(), []
    store.start_run(0)
    index = os.open(tmp_path / "seawall.db-shm", os.O_RDONLY)  # closed last, since closing drops SQLite's locks
    observed = Observed(syncer.connect(store.path), index, writing)
    observed.commits_to_fail = failures
    monkeypatch.setattr(syncer, "connect", lambda path: observed)
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, index)
        stack.callback(store.close)
        thread = syncer.Syncer(store.path, store.seal, writing, lambda: finished.append(True))
        stack.callback(thread.close)
        for count, size in enumerate([4_000_000, 4_000_000, 0, 0, 4_000_000], 1):
            if size:
                with writing:
                    store.db.execute("INSERT INTO journal VALUES (NULL, 0, zeroblob(?))", (size,))
            thread.checkpoint_soon()
            wait_until(lambda count=count: len(finished) == count)
    assert observed.checkpoints >= 5 and observed.races == 0
