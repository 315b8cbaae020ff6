"""Runs the contract's operations, and commits them in groups.

Writes wait for the end of the loop's turn, or of a few. Then all of them are applied and committed in one go, or
undone if the commit fails. Nothing else runs in between, so what a read or a feed can see is already durable.
"""

import asyncio
import logging
import sqlite3
import threading
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

from msgspec.structs import asdict

from seawall.base.names import shown
from seawall.base.quantities import format_size
from seawall.base.records import Record
from seawall.base.throttled_log import ThrottledLog
from seawall.engine import contract as ops
from seawall.engine.bounds import Bounds
from seawall.engine.clock import Clock
from seawall.engine.embedded.cursors import Cursors
from seawall.engine.embedded.eviction import Eviction
from seawall.engine.embedded.journal import Journal
from seawall.engine.embedded.leases import Leases
from seawall.engine.embedded.limiters import Limiters
from seawall.engine.embedded.logs import Log, Logs
from seawall.engine.embedded.maps import Maps
from seawall.engine.embedded.receipts import NOT_APPLIED, Receipts
from seawall.engine.embedded.refusals import Refusals
from seawall.engine.embedded.retention import Retention
from seawall.engine.embedded.store import Store
from seawall.engine.embedded.syncer import MAX_WAL_BYTES, Syncer
from seawall.errors import Error, Full, OutcomeUnknown, StorageError

logger = logging.getLogger("seawall.engine")

TICK_S = 0.05
GATHER_S = 0.0005
"""While each turn of the loop brings several more writes, they wait so long to share a commit."""
SWEEP_KEYS = 1000
SWEEP_LAG_S = 2 * TICK_S
"""The sweep runs each tick, so an expiry that has waited longer than this is part of a backlog."""
CHARGE_DISK_EVERY_US = 2_000_000
SHRINK_WHEN_CALM_FOR_US = 5_000_000
COMMIT_BYTES = 32 * 1024  # about what a commit adds to the WAL beyond its data
MAINTENANCE_BYTES = 2 * 1024 * 1024  # and a turn of maintenance tasks

_Batch = tuple[Sequence[ops.Op], ops.Done]


class EmbeddedEngine:
    """With no folder, nothing outlives the engine."""

    node = ""

    def __init__(self, folder: Path | None, bounds: Bounds) -> None:
        self._bounds = bounds
        self._clock = clock = Clock()
        self._store = store = Store(folder)
        self._disk = store.disk
        self._logs = logs = Logs(store, clock)
        self._maps = maps = Maps(clock, logs)
        self._leases = leases = Leases(maps)
        self._receipts = Receipts()
        self._limiters = Limiters(clock)
        self._cursors = cursors = Cursors(store, clock, logs)
        self._journal = Journal(store, clock, maps, self._receipts)
        self._retention = Retention(store, clock, logs, cursors, bounds, self._trimmed)
        self._eviction = Eviction(store, maps, logs, cursors, self._retention, bounds, self._transaction)
        self._refusals = Refusals(store, maps, self._eviction, bounds.max_memory)
        try:
            with store.opening():
                self._journal.load()
                self._retention.load(logs.load())
                store.start_run(logs.appended)
        except Error:
            store.close()
            raise
        clock.follow_wall_clock()
        self.now = clock.now

        self._reads: dict[type[ops.Op], Callable[[Any], Any]] = {
            ops.Get: maps.get,
            ops.Inspect: maps.inspect,
            ops.Fetch: maps.fetch,
            ops.Measure: maps.measure,
            ops.Count: maps.count,
            ops.Scan: maps.scan,
            ops.Snapshot: maps.snapshot,
            ops.Read: logs.read,
            ops.Locate: logs.locate,
            ops.ListCursors: cursors.all,
            ops.Take: self._limiters.take,  # a write, but one that needs no disk
        }
        self._operations: dict[type[ops.Op], Callable[[Any], Any]] = {
            **self._reads,
            ops.Set: maps.set,
            ops.Swap: maps.swap,
            ops.Delete: maps.delete,
            ops.Increment: maps.increment,
            ops.Expire: maps.expire,
            ops.Clear: maps.clear,
            ops.Acquire: leases.acquire,
            ops.Renew: self._renew,
            ops.Revoke: leases.revoke,
            ops.Publish: logs.publish,
            ops.Once: self._once,
            ops.Retire: lambda op: self._receipts.retire(op.client, op.lowest_open),
            ops.Follow: logs.follow,
            ops.FollowPatterns: self._follow_patterns,
            ops.ClaimCursor: cursors.claim,
            ops.SaveCursor: cursors.save,
            ops.DropCursor: cursors.drop,
        }
        self._queue: list[_Batch] = []
        self._patterns: set[bytes] = set()
        self._gathered, self._gather_until = 0, 0.0
        self._writing = threading.Lock()
        self._syncer: Syncer | None = None
        self._turn_due = self._maintenance_due = self._closed = self._hear_all = self._may_refuse = False
        self._disk_keeps_up = True
        self._unsealed = False
        self._write_budget_bytes = 0  # the bytes that may be written before the disk is looked at again
        self._last_busy = self._cursors_expired = self._disk_charged = self._watchers_checked = 0
        self._storage_failures, self._listener_failures = ThrottledLog(logger), ThrottledLog(logger)

    def start(self, listener: ops.Listener) -> None:
        self._listener = listener
        self._loop = loop = asyncio.get_running_loop()
        if path := self._store.path:
            freed = partial(loop.call_soon_threadsafe, self._disk_freed)
            self._syncer = Syncer(path, self._store.seal, self._writing, freed)
        with self._writing:
            self._run_maintenance_task(self._look_at_disk)
        self._timer = loop.call_later(TICK_S, self._tick)

    def describe(self) -> dict[str, int | str]:
        return {
            "engine": "embedded",
            "used_memory": self._eviction.used_memory,
            "maxmemory": self._bounds.max_memory,
            "logs": len(self._logs.by_key),
            "log_bytes": self._retention.total,
            "log_cap": self._eviction.cap,
            **asdict(self._eviction.counts),
        }

    def health(self) -> ops.EngineHealth:
        lag_s = (self.now() - self._maps.swept_until()) / 1e6
        return ops.EngineHealth(lag_s, "it is deleting expired entries") if lag_s > SWEEP_LAG_S else ops.EngineHealth()

    def shards(self) -> Sequence[ops.ShardInfo]:
        return ()

    def work(self) -> Sequence[ops.Work]:
        return ()

    def heard_until(self, every: float) -> int:
        return self._maps.swept_until()

    def tell(self, message: bytes, node: str = "") -> None:
        self._listener.told(message)

    def read(self, batch: Sequence[ops.Op], done: ops.Done, timeout: float = 0, early: ops.Early | None = None) -> None:
        results = []
        for op in batch:
            try:
                results.append(self._reads[type(op)](op))
            except Error as error:
                results.append(error.detached())
            except sqlite3.Error as error:
                results.append(self._store.explain(error))
        done(results)

    def write(
        self, batch: Sequence[ops.Op], done: ops.Done, timeout: float = 0, early: ops.Early | None = None
    ) -> None:
        if not self._queue:
            self._gather_until = monotonic() + GATHER_S
        self._queue.append((batch, done))
        if not self._turn_due:
            self._turn_soon()

    def pin(self, log: ops.LogId, after: int) -> None:
        if (found := self._logs.by_key.get(log)) and found.pin != after:
            found.pin = after
            self._logs.touch(found)

    def release(self, log: ops.LogId) -> None:
        if found := self._logs.by_key.get(log):
            found.followed, found.pin, found.used = False, None, self.now()
            if log[0] == ops.TOPICS:
                self._logs.touch(found)
            else:
                self._logs.forget(found)
                self._retention.drop(found)

    async def close(self) -> None:
        self._timer.cancel()
        self._closed = True
        if self._syncer:
            await asyncio.to_thread(self._syncer.close)
        while self._queue:
            self._commit_queue()
        self._run_maintenance_task(self._seal)
        self._store.close()

    def _tick(self) -> None:
        self._timer = self._loop.call_later(TICK_S, self._tick)
        self._clock.follow_wall_clock()
        self._receipts.expire(self.now())
        self._limiters.tidy()
        self._write_budget_bytes = 0
        self._maintenance_due = True
        self._turn_soon()

    def _disk_freed(self) -> None:
        self._disk_keeps_up = True
        self._turn_soon()

    def _turn_soon(self) -> None:
        if not self._turn_due:
            self._turn_due = True
            self._loop.call_soon(self._turn)

    def _turn(self) -> None:
        self._turn_due = False
        if len(self._queue) > self._gathered + 1 and monotonic() < self._gather_until:
            self._gathered = len(self._queue)
            self._turn_soon()
            return
        self._gathered = 0
        if self._closed or not self._disk_keeps_up or not self._writing.acquire(blocking=False):
            return  # the syncer calls back when it is done
        try:
            if self._queue:
                self._commit_queue()
            if self._maintenance_due or self._eviction.due:
                self._maintenance_due = False
                self._do_maintenance()
            if self._write_budget_bytes <= 0:
                self._run_maintenance_task(self._look_at_disk)
        finally:
            self._writing.release()

    def _look_at_disk(self) -> None:
        """Seals what was committed, and fits the WAL and the logs to the room that is left."""
        disk, syncer = self._disk, self._syncer
        limit = MAX_WAL_BYTES
        if syncer:
            disk.refill(syncer.wal_size())
            if syncer.stuck and disk.free < syncer.wal_size():
                disk.release()
            limit = disk.share(limit)
            self._disk_keeps_up = syncer.keeping_up(limit)
        self._write_budget_bytes = limit // 4
        self._eviction.fit_to_disk()
        if self.now() - self._disk_charged > CHARGE_DISK_EVERY_US:
            self._disk_charged = self.now()
            self._eviction.charge_disk_shortage()
        self._seal()

    def _seal(self) -> None:
        if self._syncer and self._unsealed:
            self._store.add_seal(self._logs.appended)
            self._syncer.seal, self._unsealed = self._store.seal, False

    def _commit_queue(self) -> None:
        batches, self._queue = self._queue, []
        if self._disk.full and self._syncer and not self._closed:
            self._disk.refill(self._syncer.wal_size())
        try:
            results = self._transaction(lambda: [[*map(self._apply, batch)] for batch, _ in batches])
        except Error as failure:
            results = [[self._without_disk(op, failure.detached()) for op in batch] for batch, _ in batches]
        except Exception:
            logger.exception("a group of writes failed")
            results = [[OutcomeUnknown("the node failed on this write: see its log")] * len(b) for b, _ in batches]
        for (_, done), answers in zip(batches, results, strict=True):
            try:
                done(answers)
            except Exception:
                logger.exception("an acknowledgement failed")  # the other batches still get theirs

    def _transaction(self, work: Callable[[], Any]) -> Any:
        """Commits what `work` changes and tells the listener, or undoes all of it and raises the reason."""
        had_reserve = not self._disk.full
        try:
            return self._attempt(work)
        except Full:
            if not (had_reserve and self._disk.full):
                raise
        return self._attempt(work)  # what adds nothing now has the reserve's room

    def _attempt(self, work: Callable[[], Any]) -> Any:
        if self._syncer and self._syncer.failure:
            raise StorageError(f"the disk failed to sync {self._store.path} ({self._syncer.failure}): restart the node")
        self._clock.saw(self.now())
        self._may_refuse = self._refusals.possible
        try:
            self._store.begin()
            result = work()
            size = self._journal.write()
            written = self._logs.write()
            for _, record in written:
                size += record.size
            self._write_budget_bytes -= size + COMMIT_BYTES
            if self._write_budget_bytes < 0:
                self._check_room(size)
            self._store.commit()
        except BaseException as error:
            self._maps.undo()
            self._logs.undo()
            self._receipts.undo()
            self._store.rollback()
            if isinstance(error, sqlite3.Error):
                raise self._failed(error) from error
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
        if self._syncer:
            self._syncer.unsynced = self._unsealed = True
        self._last_busy = self._clock.stamp
        self._maps.settle()
        self._receipts.settle()
        for log in self._logs.created:
            self._retention.created(log)
        heard = [(log, record) for log, record in written if log.followed or self._hear_all]
        self._logs.settle(written)
        for log, record in written:
            self._retention.grew(log, record.size)
        for log, record in heard:
            self._notify(log, self._listener.appended, log.epoch, record)

    def _notify(self, log: Log, hear: Callable[..., None], *news: object) -> None:
        """If the listener fails on one log, that log's feed starts again, and the others still hear their news."""
        try:
            hear(log.key, *news)
        except Exception:
            self._listener_failures.exception("the feed of %s failed, and starts again", shown(log.key[1]))
            self._break(log, "the node failed on this feed: see its log")

    def _break(self, log: Log, reason: str) -> None:
        self.release(log.key)
        try:
            self._listener.broken(log.key, reason)
        except Exception:
            logger.exception("the feed of %s could not be ended", shown(log.key[1]))

    def _apply(self, op: ops.Op) -> Any:
        try:
            if self._may_refuse:
                self._refusals.check(op)
            return self._operations[type(op)](op)
        except Error as error:
            return self._refused(error.detached())

    def _refused(self, error: Error) -> Error:
        if isinstance(error, Full):
            self._refusals.note(error)
        return error

    def _renew(self, op: ops.Renew) -> ops.Outcome:
        self._refusals.check_cached_result(op)
        return self._leases.renew(op)

    def _once(self, op: ops.Once) -> Any:
        result = self._receipts.look_up(op.client, op.request, op.lowest_open, op.op, self._clock.stamp)
        if result is NOT_APPLIED:
            result = self._apply(op.op)
            if not isinstance(result, Error):
                self._receipts.add(op.client, op.request, op.op, result)
        return result

    def _follow_patterns(self, op: ops.FollowPatterns) -> None:
        self._patterns.difference_update(op.dropped)
        self._patterns.update(op.patterns)
        self._hear_all = bool(self._patterns)

    def _without_disk(self, op: ops.Op, failure: Error) -> Any:
        """The result of an operation whose group was not committed. What needs no disk still works."""
        if isinstance(op, ops.Once):
            known = self._receipts.result(op.client, op.request)
            return self._refused(failure) if known is NOT_APPLIED else known
        if isinstance(op, ops.Follow) and op.log in self._logs.by_key:
            extent = self._logs.follow(op)
            self._logs.settle([])
            return extent
        if isinstance(op, ops.FollowPatterns):
            return self._follow_patterns(op)
        results: list[Any] = []
        if type(op) in self._reads:
            self.read([op], results.extend)
        return results[0] if results else self._refused(failure)

    def _do_maintenance(self) -> None:
        """Each maintenance task does a millisecond or two of work a turn. One that fails is tried again at the next
        tick.
        """
        making_room = self._sweep, self._free_memory, self._eviction.enforce_cap, self._retention.step
        tasks = *making_room, self._journal.checkpoint_maps, self._expire_cursors, self._shrink
        if sum(map(self._run_maintenance_task, tasks)):
            self._write_budget_bytes -= MAINTENANCE_BYTES
            self._maintenance_due = True
            self._turn_soon()

    def _run_maintenance_task(self, task: Callable[[], bool | None]) -> bool:
        """Returns whether it has more to do."""
        try:
            return bool(task())
        except sqlite3.Error as error:
            self._failed(error)
            return False

    def _free_memory(self) -> bool:
        try:
            return self._eviction.free_memory()
        except Error as error:
            self._storage_failures.error("cannot evict cached results: %s", str(error))
            return False

    def _sweep(self) -> bool:
        if not self._maps.any_expired():
            return False
        try:
            self._transaction(lambda: self._maps.sweep(SWEEP_KEYS))
        except Error as error:
            self._break_watches(f"an entry expired, and that could not be logged: {error}")
            return False
        return True

    def _break_watches(self, reason: str) -> None:
        if self.now() - self._watchers_checked > 1_000_000:
            self._watchers_checked = self.now()
            for log in self._maps.misled():
                self._break(log, reason)

    def _expire_cursors(self) -> None:
        if self.now() - self._cursors_expired > 60_000_000:
            self._cursors_expired = self.now()
            self._cursors.expire()

    def _shrink(self) -> bool:
        if self._syncer and self._disk.low and self._store.reusable_bytes():
            self._syncer.checkpoint_soon()  # the file gets shorter only then
            return self._store.shrink()
        return self.now() - self._last_busy > SHRINK_WHEN_CALM_FOR_US and self._store.shrink()

    def _failed(self, error: sqlite3.Error) -> Error:
        failure = self._store.explain(error)
        if isinstance(failure, Full):
            self._disk.release()
        self._storage_failures.error("%s", str(failure))
        if self._syncer:
            self._syncer.checkpoint_soon()  # an emptied WAL has room without growing
        return failure

    def _trimmed(self, log: Log) -> None:
        if log.followed or log.pin is not None:
            self._notify(log, self._listener.trimmed, log.start, log.start_offset)
