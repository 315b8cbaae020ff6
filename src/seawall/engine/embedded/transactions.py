"""Commits changes to the maps and logs as one SQLite transaction, or undoes all of them in memory."""

import logging
import sqlite3
from collections.abc import Callable
from typing import Final, TypeVar

from seawall.base.quantities import format_size
from seawall.base.records import Record
from seawall.base.throttled_log import ThrottledLog
from seawall.engine.clock import Clock
from seawall.engine.contract import Listener
from seawall.engine.embedded.journal import Journal
from seawall.engine.embedded.logs import Log, Logs
from seawall.engine.embedded.maps import Maps
from seawall.engine.embedded.receipts import Receipts
from seawall.engine.embedded.retention import Retention
from seawall.engine.embedded.store import Store
from seawall.engine.embedded.syncer import Syncer
from seawall.errors import Error, Full, StorageError

COMMIT_BYTES: Final = 32 * 1024  # about what a commit adds to the WAL beyond its data

T = TypeVar("T")


class Transactions:
    """Runs one transaction at a time. After a commit, it tells `listener` of the new records."""

    listener: Listener

    def __init__(
        self, store: Store, clock: Clock, maps: Maps, logs: Logs, receipts: Receipts, retention: Retention
    ) -> None:
        self.journal = Journal(store, clock, maps, receipts)
        self.syncer: Syncer | None = None
        """`None` until the engine starts, and always if it has no folder."""
        self.announce_all = False
        """Whether the records of logs that are not followed are announced too, for patterns to match."""
        self.write_budget_bytes = 0
        """How much more may be written before the disk's free space is measured again."""
        self.last_commit = 0  # a stamp
        self.failures = ThrottledLog(logging.getLogger("seawall.engine"))
        self._store, self._disk, self._clock, self._maps, self._logs = store, store.disk, clock, maps, logs
        self._receipts, self._retention = receipts, retention
        self._unsealed = False

    def run(self, work: Callable[[], T]) -> T:
        """Commits what `work` changes, or undoes all of it and raises the reason.

        If the commit is what fills the disk, `work` runs a second time, once the disk's reserve is released. Writes
        that add data are then refused, and the others fit.
        """
        had_reserve = not self._disk.full
        try:
            return self._attempt(work)
        except Full:
            if not (had_reserve and self._disk.full):
                raise
        return self._attempt(work)

    def seal(self) -> None:
        """Adds a seal after the commits since the last one, if there are any. `integrity.py` says what a seal is."""
        if self.syncer and self._unsealed:
            self._store.add_seal(self._logs.appended)
            self.syncer.seal, self._unsealed = self._store.seal, False

    def failed(self, error: sqlite3.Error) -> Error:
        """Logs a failure of SQLite, frees what disk space it can, and returns the error for the caller."""
        failure = self._store.explain(error)
        if isinstance(failure, Full):
            self._disk.release()
        self.failures.error("%s", str(failure))
        if self.syncer:
            self.syncer.checkpoint_soon()  # an emptied WAL has room without growing
        return failure

    def _attempt(self, work: Callable[[], T]) -> T:
        if self.syncer and self.syncer.failure:
            raise StorageError(f"the disk failed to sync {self._store.path} ({self.syncer.failure}): restart the node")
        self._clock.saw(self._clock.now())
        try:
            self._store.db.execute("BEGIN")
            result = work()
            size = self.journal.write()
            written = self._logs.write()
            for _, record in written:
                size += record.size
            self.write_budget_bytes -= size + COMMIT_BYTES
            if self.write_budget_bytes < 0:
                self._check_room(size)
            self._store.commit()
        except BaseException as error:
            self._maps.undo()
            self._logs.undo()
            self._receipts.undo()
            self._store.db.rollback()
            if isinstance(error, sqlite3.Error):
                raise self.failed(error) from error
            raise
        self._settle(written)
        return result

    def _check_room(self, size: int) -> None:
        """A commit that fits in the WAL but not also in the file would leave the WAL stuck, and the disk full."""
        self._disk.measure()
        if not self._disk.full and 2 * size > self._disk.free + self._store.reusable_bytes():
            self._disk.release()
            raise self._store.no_room(f"{format_size(size)} must fit twice")

    def _settle(self, written: list[tuple[Log, Record]]) -> None:
        """Makes a committed transaction final in memory, and announces its records."""
        if self.syncer:
            self.syncer.unsynced = self._unsealed = True
        self.last_commit = self._clock.stamp
        self._maps.settle()
        self._receipts.settle()
        for log in self._logs.created:
            self._retention.created(log)
        heard = [(log, record) for log, record in written if log.followed or self.announce_all]
        self._logs.settle(written)
        for log, record in written:
            self._retention.grew(log, record.size)
        for log, record in heard:
            self.listener.appended(log.key, log.epoch, record)
