"""Takes commits from SQLite's WAL to the disk, on a thread, so that the loop never waits for an fsync.

The WAL is synced twice a second. When it has grown, it is copied into the data file while commits go on. SQLite reuses
a WAL only if a copy leaves nothing behind, so commits wait for the last, short pass; reads and feeds do not.
"""

import contextlib
import logging
import os
import sqlite3
import threading
from collections.abc import Callable
from pathlib import Path

from seawall.engine.embedded.store import WAL_BYTES, connect

log = logging.getLogger("seawall.engine")

SYNC_EVERY = 0.5
MAX_WAL_BYTES = 16 * WAL_BYTES
_FEW_PAGES = 128


class Syncer:
    def __init__(self, path: Path, writing: threading.Lock, on_free: Callable[[], object]) -> None:
        """`writing` is held by whoever writes to the file. `on_free` is called from the thread on giving it up."""
        self.unsynced = False
        """Set by the engine after each commit."""
        self.failure: OSError | None = None
        """After a failed fsync, the system may have dropped the pages: no later write can be trusted."""
        self._writing = writing
        self._on_free = on_free
        self._db = connect(path)
        self._wal = os.open(path.with_name(path.name + "-wal"), os.O_RDONLY)
        os.fsync(self._wal)  # this run's number must be safe before any position carries it
        self._checkpoint_due = threading.Event()
        self._closing = threading.Event()
        self._copying = False
        self._threads = [threading.Thread(target=work, daemon=True) for work in (self._syncs, self._checkpoints)]
        for thread in self._threads:
            thread.start()

    def keeping_up(self) -> bool:
        """Starts a checkpoint if one is due. False while the disk is so far behind that commits should wait."""
        size = os.fstat(self._wal).st_size
        if size > WAL_BYTES and not self._copying:
            self.checkpoint_soon()
        return size < MAX_WAL_BYTES or not self._copying

    def checkpoint_soon(self) -> None:
        self._checkpoint_due.set()

    def _syncs(self) -> None:
        while not self._closing.wait(SYNC_EVERY):
            if self.unsynced:
                self.unsynced = False
                try:
                    os.fsync(self._wal)
                except OSError as error:
                    self.failure = error

    def _checkpoints(self) -> None:
        while self._checkpoint_due.wait() and not self._closing.is_set():
            self._copying = True
            try:
                self._checkpoint()
                failed = False
            except sqlite3.Error as error:
                log.debug("could not empty the WAL: %s", error)  # commits fail too, and say why
                failed = True
            self._checkpoint_due.clear()
            self._copying = False
            self._on_free()
            if self._closing.wait(1 if failed else 0):
                return

    def _checkpoint(self) -> None:
        copied = 0
        for _ in range(3):
            before, copied = copied, self._copy()
            if copied - before < _FEW_PAGES:
                break
        with self._writing:
            self._copy()
            # The first write to an emptied WAL syncs its header: better here than on the loop.
            self._db.execute("UPDATE meta SET checkpoints = checkpoints + 1")

    def _copy(self) -> int:
        copied: int = self._db.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchone()[2]
        return copied

    def close(self) -> None:
        self._closing.set()
        self._checkpoint_due.set()
        for thread in self._threads:
            thread.join()
        with contextlib.suppress(OSError):  # closing the store copies and syncs it all once more
            os.fsync(self._wal)
        self._db.close()
        os.close(self._wal)
