"""Takes commits from SQLite's WAL to the disk, on a thread, so that the loop never waits for an fsync.

The WAL is synced twice a second. When it has grown, it is copied into the data file while commits go on. SQLite reuses
a WAL only if a copy leaves nothing behind, so commits wait for a second, shorter pass; reads and feeds do not.

SQLite before 3.51.3 can corrupt the file if a commit restarts the WAL just as a checkpoint begins (its "WAL-reset
bug"). A commit restarts only a WAL that is wholly copied. So a pass runs beside commits only while the WAL is known to
end with a commit that has not been copied.
"""

import contextlib
import logging
import os
import sqlite3
import threading
from collections.abc import Callable
from pathlib import Path

from seawall.base.throttled_log import ThrottledLog
from seawall.engine.embedded.integrity import SyncFile
from seawall.engine.embedded.store import connect, wal_of

log = logging.getLogger("seawall.engine")

SYNC_EVERY_S = 0.5
WAL_BYTES = 16 * 1024 * 1024  # on a roomy disk, the size to which the WAL is cut back, and past which it is emptied
MAX_WAL_BYTES = 16 * WAL_BYTES
RETRY_AFTER_S = 0.25


class Syncer:
    """Owns two threads: one that syncs the WAL, and one that checkpoints it."""

    def __init__(self, path: Path, seal: int, writing: threading.Lock, on_free: Callable[[], object]) -> None:
        """Whoever writes to the file holds `writing`. The checkpoint thread calls `on_free` after releasing it."""
        self.unsynced = False
        """Set by the engine after each commit."""
        self.seal = seal
        """The last seal committed, which the engine sets. `integrity.py` says what a seal is."""
        self.stuck = False
        """Whether the last checkpoint failed."""
        self.failure: OSError | None = None
        """After a failed fsync, the system may have dropped the pages: no later write can be trusted."""
        self._writing = writing
        self._on_free = on_free
        self._failures = ThrottledLog(log)
        self._db = connect(path)
        self._wal = os.open(wal_of(path), os.O_RDONLY)
        os.fsync(self._wal)  # positions carry this run's name, so it must be on the disk before any is given out
        self._sync_file, self._recorded_seal = SyncFile(path.parent), 0
        self._write_sync_file(seal)
        self._wal_bytes = WAL_BYTES
        self._checkpoint_due = threading.Event()
        self._closing = threading.Event()
        self._threads = [threading.Thread(target=work, daemon=True) for work in (self._syncs, self._checkpoints)]
        for thread in self._threads:
            thread.start()

    def wal_size(self) -> int:
        return os.fstat(self._wal).st_size

    def keeping_up(self, limit: int) -> bool:
        """Starts a checkpoint if one is due. False if the WAL is past `limit`, and commits should wait for that."""
        size, self._wal_bytes = self.wal_size(), min(WAL_BYTES, limit // 4)
        if size > self._wal_bytes:
            self.checkpoint_soon()
        return size < limit or self.stuck

    def checkpoint_soon(self) -> None:
        self._checkpoint_due.set()

    def _syncs(self) -> None:
        while not self._closing.wait(SYNC_EVERY_S):
            seal = self.seal
            if (self.unsynced or seal > self._recorded_seal) and not self.failure:
                self.unsynced = False
                try:
                    os.fsync(self._wal)
                except OSError as error:
                    self.failure = error
                else:
                    self._write_sync_file(seal)

    def _write_sync_file(self, seal: int) -> None:
        with contextlib.suppress(OSError):  # an older sync file is still true, and the next sync tries again
            self._sync_file.write(seal)
            self._recorded_seal = seal

    def _checkpoints(self) -> None:
        while self._checkpoint_due.wait() and not self._closing.is_set():
            try:
                self._checkpoint()
                self.stuck = False
            except sqlite3.Error as error:
                self._failures.warning("cannot copy the WAL into the data file, so the WAL keeps growing: %s", error)
                self.stuck = True
            self._checkpoint_due.clear()
            self._on_free()
            if self._closing.wait(RETRY_AFTER_S if self.stuck else 0):
                return

    def _checkpoint(self) -> None:
        self._db.execute(f"PRAGMA journal_size_limit = {self._wal_bytes}")
        if not self.stuck:  # the WAL ends with the commit below, or with the one that opened the store
            self._copy()
        with self._writing:
            self._copy()
            # This also moves a cost off the loop: the first write to an emptied WAL syncs its header.
            self._db.execute("UPDATE meta SET checkpoints = checkpoints + 1")

    def _copy(self) -> None:
        self._db.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()

    def close(self) -> None:
        self._closing.set()
        self._checkpoint_due.set()
        for thread in self._threads:
            thread.join()
        with contextlib.suppress(OSError):  # closing the store copies and syncs it all once more
            os.fsync(self._wal)
        self._db.close()
        os.close(self._wal)
