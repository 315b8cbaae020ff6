"""The embedded engine's background work: expiry, eviction, trimming, checkpoints, and watching the disk.

It runs on the event loop between commits. Each task does a millisecond or two of work at a time, and returns whether it
has more to do. A task that fails is tried again at the next tick.
"""

import sqlite3
from collections.abc import Callable
from typing import Final

from seawall.engine.clock import Clock
from seawall.engine.contract import LogId
from seawall.engine.embedded.cursors import Cursors
from seawall.engine.embedded.eviction import Eviction
from seawall.engine.embedded.maps import Maps
from seawall.engine.embedded.retention import Retention
from seawall.engine.embedded.store import Store
from seawall.engine.embedded.syncer import MAX_WAL_BYTES
from seawall.engine.embedded.transactions import Transactions
from seawall.errors import Error

SWEEP_KEYS: Final = 1000
CHARGE_DISK_EVERY_US: Final = 2_000_000
CHECK_WATCHERS_EVERY_US: Final = 1_000_000
EXPIRE_CURSORS_EVERY_US: Final = 60_000_000
SHRINK_WHEN_CALM_FOR_US: Final = 5_000_000
STEP_BYTES: Final = 2 * 1024 * 1024  # about what one step of all the tasks adds to the WAL


class Maintenance:
    """The tasks, and when each last ran. Call its methods only while holding the engine's lock for writing."""

    def __init__(
        self,
        store: Store,
        clock: Clock,
        maps: Maps,
        cursors: Cursors,
        retention: Retention,
        eviction: Eviction,
        transactions: Transactions,
        break_log: Callable[[LogId, str], None],
    ) -> None:
        self.disk_keeps_up = True
        """False while the WAL is past its limit. Commits then wait for the syncer to empty it."""
        self._store, self._now, self._maps, self._cursors = store, clock.now, maps, cursors
        self._retention, self._eviction, self._transactions, self._break = retention, eviction, transactions, break_log
        self._cursors_expired = self._disk_charged = self._watchers_checked = 0

    def step(self) -> bool:
        """Runs a step of each task. Returns whether any has more to do."""
        freeing = self._maps.free_cleared, self._sweep, self._free_memory
        making_room = *freeing, self._eviction.enforce_cap, self._retention.step
        tasks = *making_room, self._transactions.journal.checkpoint_maps, self._expire_cursors, self._shrink
        if more := sum(map(self.run, tasks)):
            self._transactions.write_budget_bytes -= STEP_BYTES
        return bool(more)

    def run(self, task: Callable[[], bool | None]) -> bool:
        """Runs one task, and handles a failure of SQLite. Returns whether the task has more to do."""
        try:
            return bool(task())
        except sqlite3.Error as error:
            self._transactions.failed(error)
            return False

    def look_at_disk(self) -> None:
        """Fits the WAL and the logs to the disk space that is left, and seals what was committed."""
        disk, syncer = self._store.disk, self._transactions.syncer
        limit = MAX_WAL_BYTES
        if syncer:
            disk.refill(syncer.wal_size())
            if syncer.stuck and disk.free < syncer.wal_size():
                disk.release()
            limit = disk.share(limit)
            self.disk_keeps_up = syncer.keeping_up(limit)
        self._transactions.write_budget_bytes = limit // 4
        self._eviction.fit_to_disk()
        if self._now() - self._disk_charged > CHARGE_DISK_EVERY_US:
            self._disk_charged = self._now()
            self._eviction.charge_disk_shortage()
        self._transactions.seal()

    def _free_memory(self) -> bool:
        try:
            return self._eviction.free_memory()
        except Error as error:
            self._transactions.failures.error("cannot evict cached results: %s", str(error))
            return False

    def _sweep(self) -> bool:
        """Deletes expired entries. If that cannot be committed, the feeds that would miss the deletes are ended."""
        if not self._maps.any_expired():
            return False
        try:
            self._transactions.run(lambda: self._maps.sweep(SWEEP_KEYS))
        except Error as error:
            if self._now() - self._watchers_checked > CHECK_WATCHERS_EVERY_US:
                self._watchers_checked = self._now()
                for log in self._maps.misled():
                    self._break(log.key, f"an entry expired, and that could not be logged: {error}")
            return False
        return True

    def _expire_cursors(self) -> None:
        if self._now() - self._cursors_expired > EXPIRE_CURSORS_EVERY_US:
            self._cursors_expired = self._now()
            self._cursors.expire()

    def _shrink(self) -> bool:
        """Gives the file's free pages back: at once if the disk is low, and otherwise when writes have paused."""
        if self._transactions.syncer and self._store.disk.low and self._store.reusable_bytes():
            self._transactions.syncer.checkpoint_soon()  # the file gets shorter only at a checkpoint
            return self._store.shrink()
        return self._now() - self._transactions.last_commit > SHRINK_WHEN_CALM_FOR_US and self._store.shrink()
