"""Runs the contract's operations, and commits them in groups.

Writes are queued until the end of the event loop's turn, or of a few turns. Then all of them are applied and committed
together, or undone if the commit fails.
Nothing else runs in between, so what a read or a feed can see is already durable.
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

from seawall.engine import contract as ops
from seawall.engine.clock import Clock
from seawall.engine.embedded.cursors import Cursors
from seawall.engine.embedded.eviction import Eviction
from seawall.engine.embedded.leases import Leases
from seawall.engine.embedded.limiters import Limiters
from seawall.engine.embedded.logs import Log, Logs
from seawall.engine.embedded.maintenance import Maintenance
from seawall.engine.embedded.maps import Maps
from seawall.engine.embedded.receipts import NOT_APPLIED, Receipts
from seawall.engine.embedded.refusals import Refusals
from seawall.engine.embedded.retention import Retention
from seawall.engine.embedded.store import Store
from seawall.engine.embedded.syncer import Syncer
from seawall.engine.embedded.transactions import Transactions
from seawall.engine.guarded_listener import GuardedListener
from seawall.engine.room import Bounds
from seawall.errors import Error, Full, OutcomeUnknown

logger = logging.getLogger("seawall.engine")

TICK_S = 0.05
GATHER_S = 0.0005
"""While each turn of the loop brings several more writes, writes wait up to this long to share a commit."""
SWEEP_LAG_S = 2 * TICK_S
"""The sweep runs each tick, so an expiry that has waited longer than this is part of a backlog."""

_Batch = tuple[Sequence[ops.Op], ops.Done]


class EmbeddedEngine:
    """The `Engine` that runs in the node's own process. With no folder, nothing outlives it.

    It puts the parts together, hands each operation to the part that runs it, and decides when to commit.
    """

    node = ""

    def __init__(self, folder: Path | None, bounds: Bounds) -> None:
        self._bounds = bounds
        self._clock = clock = Clock()
        self._store = store = Store(folder)
        self._logs = logs = Logs(store, clock)
        self._maps = maps = Maps(clock, logs)
        self._leases = leases = Leases(maps)
        self._receipts = Receipts()
        self._limiters = Limiters(clock)
        cursors = Cursors(store, clock, logs)
        self._retention = retention = Retention(store, clock, logs, cursors, bounds, self._trimmed)
        self._transactions = transactions = Transactions(store, clock, maps, logs, self._receipts, retention)
        self._eviction = eviction = Eviction(store, maps, logs, cursors, retention, bounds, transactions.run)
        self._maintenance = Maintenance(store, clock, maps, cursors, retention, eviction, transactions, self._break)
        self._refusals = Refusals(store, maps, self._eviction, bounds.max_memory)
        try:
            with store.opening():
                transactions.journal.load()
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
        self._handlers: dict[type[ops.Op], Callable[[Any], Any]] = {
            **self._reads,
            ops.Set: maps.set,
            ops.Swap: maps.swap,
            ops.Delete: maps.delete,
            ops.Increment: maps.increment,
            ops.IncrementFloat: maps.increment_float,
            ops.Append: maps.append,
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
        self._turn_due = self._maintenance_due = self._closed = self._may_refuse = False

    def start(self, listener: ops.Listener) -> None:
        self._listener = self._transactions.listener = GuardedListener(listener, self._break)
        self._loop = loop = asyncio.get_running_loop()
        if path := self._store.path:
            freed = partial(loop.call_soon_threadsafe, self._disk_freed)
            self._transactions.syncer = Syncer(path, self._store.seal, self._writing, freed)
        with self._writing:
            self._maintenance.run(self._maintenance.look_at_disk)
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
        if self._transactions.syncer:
            await asyncio.to_thread(self._transactions.syncer.close)
        while self._queue:
            self._commit_queue()
        self._maintenance.run(self._transactions.seal)
        self._store.close()

    def _tick(self) -> None:
        self._timer = self._loop.call_later(TICK_S, self._tick)
        self._clock.follow_wall_clock()
        self._receipts.expire(self.now())
        self._limiters.tidy()
        self._transactions.write_budget_bytes = 0
        self._maintenance_due = True
        self._turn_soon()

    def _disk_freed(self) -> None:
        self._maintenance.disk_keeps_up = True
        self._turn_soon()

    def _turn_soon(self) -> None:
        if not self._turn_due:
            self._turn_due = True
            self._loop.call_soon(self._turn)

    def _turn(self) -> None:
        """Commits the queued writes and does a step of maintenance, unless more writes are still arriving."""
        self._turn_due = False
        if len(self._queue) > self._gathered + 1 and monotonic() < self._gather_until:
            self._gathered = len(self._queue)
            self._turn_soon()
            return
        self._gathered = 0
        if self._closed or not self._maintenance.disk_keeps_up or not self._writing.acquire(blocking=False):
            return  # the syncer calls back when it is done
        try:
            if self._queue:
                self._commit_queue()
            if self._maintenance_due or self._eviction.due:
                self._maintenance_due = False
                if self._maintenance.step():
                    self._maintenance_due = True
                    self._turn_soon()
            if self._transactions.write_budget_bytes <= 0:
                self._maintenance.run(self._maintenance.look_at_disk)
        finally:
            self._writing.release()

    def _commit_queue(self) -> None:
        batches, self._queue = self._queue, []
        if self._store.disk.full and self._transactions.syncer and not self._closed:
            self._store.disk.refill(self._transactions.syncer.wal_size())
        try:
            results = self._transactions.run(partial(self._apply_all, batches))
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

    def _apply_all(self, batches: list[_Batch]) -> list[list[Any]]:
        self._may_refuse = self._refusals.possible
        return [[*map(self._apply, batch)] for batch, _ in batches]

    def _trimmed(self, log: Log) -> None:
        if log.followed or log.pin is not None:
            self._listener.trimmed(log.key, log.start, log.start_offset)

    def _break(self, log: ops.LogId, reason: str) -> None:
        self.release(log)
        self._listener.broken(log, reason)

    def _apply(self, op: ops.Op) -> Any:
        try:
            if self._may_refuse:
                self._refusals.check(op)
            return self._handlers[type(op)](op)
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
        self._transactions.announce_all = bool(self._patterns)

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
