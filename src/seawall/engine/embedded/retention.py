"""Keeps the logs within their bounds, and forgets idle ones.

A log keeps its history, by age and bytes. Beyond that it keeps what a lagging receiver pins, up to the spool's age, and
what a stored cursor pins. All logs also share one cap, which `Eviction` enforces.
"""

import heapq
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from seawall.engine.clock import Clock
from seawall.engine.embedded.cursors import Cursors
from seawall.engine.embedded.integrity import RECORD_INTACT, checksum
from seawall.engine.embedded.logs import Log, Logs
from seawall.engine.embedded.store import Store
from seawall.engine.room import LogBounds

STEP_ROWS = 500
STEP_BYTES = 2 * 1024 * 1024
STEP_LOGS = 100
_SECOND_US = 1_000_000


class Cut(NamedTuple):
    """Where to trim a log: its new start, and the run that wrote the last event removed.

    `again` is the stamp at which to look at the log again, or 0 for at once.
    """

    start: int
    offset: int
    run: int
    again: int


class Retention:
    """Trims and deletes logs in small steps. A heap says when each log is next to be looked at: its next visit."""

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
        """The bytes in all logs."""
        self._store, self._clock, self._logs, self._cursors, self._on_trim = store, clock, logs, cursors, on_trim
        self._history_bytes = bounds.history_bytes
        self._history_age = int(bounds.history_age * _SECOND_US)
        self._spool_age = int(bounds.spool_age * _SECOND_US)
        self._by_rank: list[set[Log]] = [set() for _ in range(64)]  # logs by the bit length of their size
        self._visits: list[tuple[int, int, Log]] = []  # each log is in this heap once, or in `_dead`
        self._dead: OrderedDict[Log, None] = OrderedDict()
        self._newly_dead = 0
        self._oversized: dict[Log, int] = {}  # logs past `history_bytes`, and when to look at each

    def load(self, logs: list[Log]) -> None:
        now = self._clock.now()
        for log in logs:
            self.grew(log, log.size)
            if self._alive(log):
                heapq.heappush(self._visits, (now, log.id, log))
            else:
                self.drop(log)

    def created(self, log: Log) -> None:
        heapq.heappush(self._visits, (log.used + self._history_age, log.id, log))

    def drop(self, log: Log) -> None:
        """Deletes, in the background, a log that is already forgotten."""
        self._dead[log] = None
        self._newly_dead += 1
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

    def largest(self) -> Log:
        """The largest log, or among very many one that is at least half as large."""
        largest = next(logs for logs in reversed(self._by_rank) if logs)
        return max(largest, key=lambda log: log.size) if len(largest) < 100 else next(iter(largest))

    def bury(self) -> bool:
        """Deletes forgotten logs from the file, faster than eviction adds more. Returns whether there were any.

        They are deleted in order. Otherwise a crash could bring back an earlier log of some name without the later one,
        and a receiver would resume in it and not learn what it had missed.
        """
        cuts: dict[Log, Cut] = {}
        room, most, self._newly_dead = STEP_BYTES, STEP_LOGS + self._newly_dead, 0
        for log in self._dead:
            cut = cuts[log] = self.cut_oldest(log, log.size, log.head)
            room -= cut.offset - log.start_offset
            if cut.start < log.head or room <= 0 or len(cuts) >= most:
                break
        self.apply(cuts, [log for log, cut in cuts.items() if cut.start == log.head])
        return bool(cuts)

    def step(self) -> bool:
        """Does one step of the trimming and deleting that is due. Returns whether there may be more."""
        now = self._clock.now()
        if self.bury():
            return True
        for log, due in self._oversized.items():
            if due <= now:
                self._trim_oversized(log, now)
                return True
        return self._visit(now)

    def _trim_oversized(self, log: Log, now: int) -> None:
        cut = self._cut_by_bounds(log)
        self.apply({log: cut})
        del self._oversized[log]
        if log.size > self._history_bytes:
            self._oversized[log] = cut.again and now + _SECOND_US

    def _visit(self, now: int) -> bool:
        cuts: dict[Log, Cut] = {}
        room = STEP_BYTES
        while self._visits and self._visits[0][0] <= now and len(cuts) < STEP_LOGS and room > 0:
            log = self._visits[0][2]
            if self._alive(log):
                cuts[log] = self._cut_by_bounds(log)
                room -= cuts[log].offset - log.start_offset
            heapq.heappop(self._visits)
        idle = [log for log, cut in cuts.items() if cut.start == log.head and self._unwanted(log, now)]
        try:
            self.apply(cuts, idle)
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

    def _oldest_records(self, log: Log) -> Iterator[tuple[int, int, int, int]]:
        """Yields the last event, end offset, stamp and run of each of the oldest records, up to a step's limits."""
        rows = f"records WHERE log = ? AND {RECORD_INTACT}"
        query = f"SELECT last, offset + size, stamp, run FROM {rows} ORDER BY last LIMIT ?"
        for row in self._store.db.execute(query, (log.id, STEP_ROWS)):
            yield row
            if row[1] - log.start_offset >= STEP_BYTES:
                return

    def cut_oldest(self, log: Log, size: int, through: int) -> Cut:
        """Plans to trim the oldest `size` bytes in whole records, within one step and not past event `through`."""
        cut = Cut(log.start, log.start_offset, 0, 0)
        if through <= log.start:
            return cut
        for last, end, _, run in self._oldest_records(log):
            if last > through or cut.offset - log.start_offset >= size:
                return cut
            cut = Cut(last, end, run, 0)
        # With no intact record left, only the head is a place to cut at.
        return cut if cut.start > log.start or through < log.head else Cut(log.head, log.head_offset, 0, 0)

    def _cut_by_bounds(self, log: Log) -> Cut:
        """Plans to trim, within one step, the records that are past the log's history and are not pinned."""
        now, start, offset, run = self._clock.now(), log.start, log.start_offset, 0
        stored = self._cursors.lowest(log)
        soon = now + max(_SECOND_US, self._history_age // 60)
        for last, end, stamp, written_in in self._oldest_records(log):
            if now - stamp < self._history_age and log.head_offset - offset <= self._history_bytes:
                return Cut(start, offset, run, max(soon, stamp + self._history_age))
            if (stored is not None and last > stored) or (
                log.pin is not None and last > log.pin and now - stamp < self._spool_age
            ):
                return Cut(start, offset, run, soon)
            start, offset, run = last, end, written_in
        if log.start < start < log.head:
            return Cut(start, offset, run, 0)
        since = log.used if now - log.used < self._history_age else now  # an idle log that stays needs few visits
        return Cut(log.head, log.head_offset, run, max(soon, since + self._history_age))

    def apply(self, cuts: dict[Log, Cut], gone: Sequence[Log] = ()) -> int:
        """Trims the logs, and deletes those that are `gone`. Returns how many events that removed."""
        cuts = {log: cut for log, cut in cuts.items() if cut.start > log.start}
        if not cuts and not gone:
            return 0
        events = sum(cut.start - log.start for log, cut in cuts.items())
        with self._store.transaction() as db:
            for log, cut in cuts.items():
                db.execute("DELETE FROM records WHERE log = ? AND last <= ?", (log.id, cut.start))
                row = (*cut[:3], checksum(log.id, *log.key, *cut[:3]), log.id)
                db.execute("UPDATE logs SET floor = ?, offset = ?, run = ?, crc = ? WHERE id = ?", row)
            db.executemany("DELETE FROM logs WHERE id = ?", [(log.id,) for log in gone])
            counts = self._logs.appended, sum(log.head for log in gone)
            db.execute("UPDATE meta SET appended = ?, forgotten = forgotten + ?", counts)
        for log, cut in cuts.items():
            freed = cut.offset - log.start_offset
            log.start, log.start_offset = cut.start, cut.offset
            self.grew(log, -freed)
            if self._alive(log):
                self._on_trim(log)
        for log in gone:
            self._dead.pop(log, None)
            if self._alive(log):
                self._logs.forget(log)
        return events
