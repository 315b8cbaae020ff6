"""Keeps the logs within their bounds, and forgets idle ones.

A log keeps its history, by age and bytes. Beyond that it keeps what a lagging receiver pins, up to the spool's age, and
what a stored cursor pins. All logs share one cap, which nothing pins: there the largest log is trimmed. The cap
follows the room on the disk, so that a backlog gives way before a write is refused.
"""

import heapq
from collections.abc import Callable
from typing import NamedTuple

from seawall.engine.bounds import LogBounds
from seawall.engine.clock import Clock
from seawall.engine.embedded.checksums import RECORD_INTACT, checksum
from seawall.engine.embedded.cursors import Cursors
from seawall.engine.embedded.logs import Log, Logs
from seawall.engine.embedded.store import Store

STEP_ROWS = 500
STEP_BYTES = 2 * 1024 * 1024
STEP_LOGS = 100
MIN_CAP = 1024 * 1024
_SECOND = 1_000_000


class _Cut(NamedTuple):
    """A log's new floor, and when to look at it again: 0 for at once."""

    floor: int
    offset: int
    run: int
    again: int


class Retention:
    def __init__(
        self,
        store: Store,
        clock: Clock,
        logs: Logs,
        cursors: Cursors,
        bounds: LogBounds,
        on_trim: Callable[[Log], None],
    ) -> None:
        self.total = 0
        self.cap = self._log_bytes = bounds.log_bytes
        self._store, self._clock, self._logs, self._cursors, self._on_trim = store, clock, logs, cursors, on_trim
        self._history_bytes = bounds.history_bytes
        self._history_age = int(bounds.history_age * _SECOND)
        self._spool_age = int(bounds.spool_age * _SECOND)
        self._by_rank: list[set[Log]] = [set() for _ in range(64)]  # finds a log at least half as large as any
        self._visits: list[tuple[int, int, Log]] = []  # each log is in this heap once, or in `_dead`
        self._dead: dict[Log, None] = {}
        self._oversized: dict[Log, int] = {}  # and when to look at each

    def load(self, logs: list[Log]) -> None:
        now = self._clock.now()
        for log in logs:
            self.grew(log, log.size)
            if self._alive(log):
                heapq.heappush(self._visits, (now, log.id, log))
            else:
                self.drop(log)

    def fit_cap(self) -> None:
        """Logs may grow to a quarter of their room. What they hold beyond that goes only as the disk runs out."""
        disk = self._store.disk
        room = disk.spare + self._store.reusable_bytes() + self.total
        self.cap = min(self._log_bytes, max(MIN_CAP, room // 4, min(self.total, room - disk.reserve)))

    def created(self, log: Log) -> None:
        heapq.heappush(self._visits, (log.used + self._history_age, log.id, log))

    def drop(self, log: Log) -> None:
        """Deletes, in the background, a log that is already forgotten."""
        self._dead[log] = None
        if len(self._visits) > 2 * len(self._logs.by_key) + 1000:
            self._visits = sorted(visit for visit in self._visits if self._alive(visit[2]))

    def grew(self, log: Log, size: int) -> None:
        self.total += size
        rank = log.size.bit_length()
        if rank != log.rank:
            self._by_rank[log.rank].discard(log)
            log.rank = rank
            if rank:
                self._by_rank[rank].add(log)
        if size > 0 and log.size > self._history_bytes:
            self._oversized.setdefault(log, 0)

    def enforce_cap(self) -> None:
        while self.total > self.cap:
            largest = next(logs for logs in reversed(self._by_rank) if logs)
            log = max(largest, key=lambda log: log.size) if len(largest) < 100 else next(iter(largest))
            wanted = min(self.total - self.cap + min(STEP_BYTES, self.cap // 64), log.size // 2 + 1)
            self._apply({log: self._cut(log, log.floor_offset + wanted)}, [])

    def step(self) -> bool:
        """Does a little of what is due. Returns whether there is more."""
        now = self._clock.now()
        if self._dead:
            log = next(iter(self._dead))
            cut = self._cut(log, log.head_offset)
            self._apply({log: cut}, [log] if cut.floor == log.head else [])
            return True
        for log, due in self._oversized.items():
            if due <= now:
                self._trim_oversized(log, now)
                return True
        return self._visit(now)

    def _trim_oversized(self, log: Log, now: int) -> None:
        cut = self._cut(log, None)
        self._apply({log: cut}, [])
        del self._oversized[log]
        if log.size > self._history_bytes:
            self._oversized[log] = cut.again and now + _SECOND

    def _visit(self, now: int) -> bool:
        cuts: dict[Log, _Cut] = {}
        room = STEP_BYTES
        while self._visits and self._visits[0][0] <= now and len(cuts) < STEP_LOGS and room > 0:
            log = self._visits[0][2]
            if self._alive(log):
                cuts[log] = self._cut(log, None)
                room -= cuts[log].offset - log.floor_offset
            heapq.heappop(self._visits)
        idle = [log for log, cut in cuts.items() if cut.floor == log.head and self._unwanted(log, now)]
        try:
            self._apply(cuts, idle)
        finally:
            for log, cut in cuts.items():
                if self._alive(log):
                    heapq.heappush(self._visits, (cut.again, log.id, log))
        return bool(cuts)

    def _alive(self, log: Log) -> bool:
        return self._logs.by_key.get(log.key) is log

    def _unwanted(self, log: Log, now: int) -> bool:
        wanted = log.followed or log.pin is not None or now - log.used < self._history_age
        return not wanted and not self._cursors.remembers(log)

    def _cut(self, log: Log, to_offset: int | None) -> _Cut:
        """How far the log can be trimmed in one step: up to an offset whatever pins it, or else by its bounds."""
        now, floor, offset, run = self._clock.now(), log.floor, log.floor_offset, 0
        stored = self._cursors.lowest(log) if to_offset is None else None
        soon = now + max(_SECOND, self._history_age // 60)
        rows = f"records WHERE log = ? AND {RECORD_INTACT}"
        query = f"SELECT last, offset + size, stamp, run FROM {rows} ORDER BY last LIMIT ?"
        for last, end, stamp, written_in in self._store.db.execute(query, (log.id, STEP_ROWS)):
            if to_offset is not None:
                if offset >= to_offset:
                    return _Cut(floor, offset, run, 0)
            elif now - stamp < self._history_age and log.head_offset - offset <= self._history_bytes:
                return _Cut(floor, offset, run, max(soon, stamp + self._history_age))
            elif (stored is not None and last > stored) or (
                log.pin is not None and last > log.pin and now - stamp < self._spool_age
            ):
                return _Cut(floor, offset, run, soon)
            floor, offset, run = last, end, written_in
            if offset - log.floor_offset >= STEP_BYTES:
                break
        if log.floor < floor < log.head:
            return _Cut(floor, offset, run, 0)
        since = log.used if now - log.used < self._history_age else now  # an idle log that stays needs few visits
        return _Cut(log.head, log.head_offset, run, max(soon, since + self._history_age))

    def _apply(self, cuts: dict[Log, _Cut], gone: list[Log]) -> None:
        cuts = {log: cut for log, cut in cuts.items() if cut.floor > log.floor}
        if not cuts and not gone:
            return
        with self._store.transaction() as db:
            for log, cut in cuts.items():
                db.execute("DELETE FROM records WHERE log = ? AND last <= ?", (log.id, cut.floor))
                row = (*cut[:3], checksum(log.id, *log.key, *cut[:3]), log.id)
                db.execute("UPDATE logs SET floor = ?, offset = ?, run = ?, crc = ? WHERE id = ?", row)
            db.executemany("DELETE FROM logs WHERE id = ?", [(log.id,) for log in gone])
            counts = self._logs.appended, sum(log.head for log in gone)
            db.execute("UPDATE meta SET appended = ?, forgotten = forgotten + ?", counts)
        for log, cut in cuts.items():
            freed = cut.offset - log.floor_offset
            log.floor, log.floor_offset = cut.floor, cut.offset
            self.grew(log, -freed)
            if self._alive(log):
                self._on_trim(log)
        for log in gone:
            self._dead.pop(log, None)
            if self._alive(log):
                self._logs.forget(log)
