"""The logs of topics, and of the maps that are followed: appending and reading.

All that a transaction adds to one log is one row, or a few if it is large. Memory holds a few numbers for each log, and
changes them only once the transaction is committed.
"""

import logging
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from zlib import crc32

import msgspec

from seawall.base.limits import DATABASES, MAX_KEY_BYTES
from seawall.base.names import format_position, shown
from seawall.base.records import Gap, Record, weight, weights
from seawall.engine import contract as ops
from seawall.engine.clock import Clock
from seawall.engine.embedded.integrity import RECORD_INTACT, checksum
from seawall.engine.embedded.store import Store
from seawall.errors import Invalid

logger = logging.getLogger("seawall.engine")

RECORD_BYTES = 384 * 1024
LOG_OVERHEAD_BYTES = 600

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(tuple[list[int], list[bytes | None], list[bytes | None]]).decode


@dataclass(slots=True, eq=False)
class Log:
    """A log that holds the events numbered after `start`, up to `head`. Offsets are in bytes, and `used` is a stamp."""

    id: int
    key: ops.LogId
    epoch: bytes
    used: int
    start: int = 0
    start_offset: int = 0
    head: int = 0
    head_offset: int = 0
    followed: bool = False
    pin: int | None = None
    rank: int = 0  # the bit length of the size, kept by `Retention`

    @property
    def size(self) -> int:
        return self.head_offset - self.start_offset

    @property
    def memory(self) -> int:
        return LOG_OVERHEAD_BYTES + len(self.key[1])


class Logs:
    """All the logs, and the events that the open transaction adds to them."""

    def __init__(self, store: Store, clock: Clock) -> None:
        self.by_key: dict[ops.LogId, Log] = {}
        self.followed_maps: list[dict[bytes, Log]] = [{} for _ in range(ops.LEASES + DATABASES)]
        self.created: list[Log] = []
        """The logs that the open transaction has created."""
        self.size = 0
        """The bytes of memory that the logs take."""
        self.appended = 0
        """How many events all logs have ever had. Each record stores this, so the loss of a last record is noticed."""
        self.with_history: OrderedDict[Log, None] = OrderedDict()
        """Every log that may hold events which nobody waits for, the least recently used first."""
        self.maybe_idle: OrderedDict[Log, None] = OrderedDict()
        """Every topic that may have no receiver, in the same order. `Eviction` takes logs off both lists."""
        self._store, self._clock = store, clock
        self._drafts: dict[Log, Record] = {}  # what the open transaction adds; `write` sets the sizes
        self._opened: list[tuple[Log, ops.Extent]] = []

    def load(self) -> list[Log]:
        """Returns every log in the file. A map's log is of no use after a restart, and is only to be deleted."""
        db, now, logs = self._store.db, self._clock.now(), []
        stamps: dict[Log, int] = {}
        columns = f"last, offset + size, stamp, {RECORD_INTACT}"
        newest = f"SELECT {columns} FROM records WHERE log = ? ORDER BY last DESC LIMIT 1"
        rows = db.execute("SELECT id, db, name, floor, offset FROM logs ORDER BY id").fetchall()
        for id, space, name, start, offset in rows:
            log = Log(id, (space, name), self._epoch(id), now, start, offset)
            log.head, log.head_offset, stamp, intact = db.execute(newest, (id,)).fetchone() or (start, offset, id, True)
            if not intact:
                raise self._store.damaged(f"the last record of {shown(name)} fails its checksum")
            self._clock.saw(stamp)
            logs.append(log)
            stamps[log] = stamp
            if space == ops.TOPICS:
                if evicted := self.by_key.get(log.key):  # it was evicted and created again before being deleted
                    self.forget(evicted)
                self._register(log)
        for log in sorted(self.by_key.values(), key=stamps.__getitem__):
            self.touch(log)
        trimmed_at, forgotten = db.execute("SELECT appended, forgotten FROM meta").fetchone()
        (written_at,) = db.execute("SELECT appended FROM records ORDER BY rowid DESC LIMIT 1").fetchone() or (0,)
        self.appended = max(trimmed_at, written_at)
        if self.appended != forgotten + sum(log.head for log in logs):
            raise self._store.damaged("the end of a topic's history is missing")
        return logs

    def ensure(self, key: ops.LogId) -> Log:
        log = self.by_key.get(key)
        if log is None:
            if len(key[1]) > MAX_KEY_BYTES:
                raise Invalid(f"a name may have {MAX_KEY_BYTES:,} bytes, and this one has {len(key[1]):,}")
            self._clock.stamp += 1
            log = Log(self._clock.stamp, key, self._epoch(self._clock.stamp), self._clock.stamp)
            self._register(log)
            self.created.append(log)
        return log

    def _epoch(self, id: int) -> bytes:
        return b"%x.%b" % (id, self._store.run_name)

    def _register(self, log: Log) -> None:
        self.by_key[log.key] = log
        self.size += log.memory
        if log.key[0] != ops.TOPICS:
            self.followed_maps[log.key[0]][log.key[1]] = log

    def forget(self, log: Log) -> None:
        del self.by_key[log.key]
        self.size -= log.memory
        self.with_history.pop(log, None)
        self.maybe_idle.pop(log, None)
        if log.key[0] != ops.TOPICS:
            del self.followed_maps[log.key[0]][log.key[1]]

    def touch(self, log: Log) -> None:
        """Notes that the log has grown, or that a receiver has moved on or left."""
        if log.head > log.start:
            self.with_history[log] = None
            self.with_history.move_to_end(log)
        if not log.followed and log.key[0] == ops.TOPICS:
            self.maybe_idle[log] = None
            self.maybe_idle.move_to_end(log)

    def put_back(self, topic: Log) -> None:
        """Returns a topic to the front of `maybe_idle`."""
        self.maybe_idle[topic] = None
        self.maybe_idle.move_to_end(topic, last=False)

    def add(self, log: Log, stamp: int, keys: Sequence[bytes | None], values: Sequence[bytes | None]) -> int:
        """Adds events to the open transaction. Returns the number of the last one."""
        if draft := self._drafts.get(log):
            draft.stamps += [stamp] * len(values)
            draft.keys += keys
            draft.values += values
        else:
            draft = self._drafts[log] = Record(log.head, log.head_offset, 0, [stamp] * len(values), [*keys], [*values])
        return log.head + len(draft.values)

    def head(self, log: Log) -> int:
        """The log's last event, counting those of the open transaction."""
        return log.head + (len(self._drafts[log].values) if log in self._drafts else 0)

    def publish(self, op: ops.Publish) -> bytes:
        log = self.ensure((ops.TOPICS, op.topic))
        self._clock.stamp += 1
        last = self.add(log, self._clock.stamp, op.message_keys or [None] * len(op.values), op.values)
        return format_position(log.epoch, last)

    def follow(self, op: ops.Follow) -> ops.Extent:
        """Returns an extent whose numbers `settle` fills in, once the transaction is committed."""
        log = self.ensure(op.log)
        self._opened.append((log, ops.Extent(log.epoch, 0, 0, 0, 0)))
        return self._opened[-1][1]

    def write(self) -> list[tuple[Log, Record]]:
        """Adds the open transaction's logs and events to the file."""
        db, run = self._store.db, self._store.run
        if self.created:
            new = [(log.id, *log.key, 0, 0, 0) for log in self.created]
            db.executemany("INSERT INTO logs VALUES (?, ?, ?, ?, ?, ?, ?)", [(*row, checksum(*row)) for row in new])
        written, rows, appended = [], [], self.appended
        for log, draft in self._drafts.items():
            draft.size = weight(draft.keys, draft.values)
            for record in (draft,) if draft.size <= RECORD_BYTES else _split(draft):
                body, count = _encode((record.stamps, record.keys, record.values)), len(record.values)
                header = log.id, record.after + count, count, record.offset, record.size, record.stamps[-1], run
                appended += count
                rows.append((*header, checksum(*header), appended, crc32(body), body))
                written.append((log, record))
        if rows:
            db.executemany("INSERT INTO records VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)
        return written

    def settle(self, written: list[tuple[Log, Record]]) -> None:
        for log, record in written:
            self.appended += len(record.values)
            log.head += len(record.values)
            log.head_offset += record.size
            log.used = record.stamps[-1]
            self.touch(log)
        for log, extent in self._opened:
            log.followed = True
            extent.start, extent.start_offset = log.start, log.start_offset
            extent.head, extent.head_offset = log.head, log.head_offset
        self._end_transaction()

    def undo(self) -> None:
        for log in self.created:
            self.forget(log)
        self._end_transaction()

    def _end_transaction(self) -> None:
        self._drafts.clear()
        self._opened.clear()
        self.created.clear()

    def read(self, op: ops.Read) -> Record | Gap:
        log = self.by_key.get(op.log)
        if log is None or op.after >= log.head:
            raise Invalid(f"the log of {shown(op.log[1])} has no event after {op.after}")
        if op.after < log.start:
            return Gap(log.start, log.start_offset, ops.TRIMMED)
        query = (
            f"SELECT last, count, offset, size, crc, body FROM records WHERE log = ? AND last > ? AND {RECORD_INTACT}"
        )
        rows = self._store.db.execute(f"{query} ORDER BY last", (log.id, op.after))
        whole, resume = Record(0, 0, 0, [], [], []), (log.head, log.head_offset)
        for last, count, offset, size, crc, body in rows:
            reached = whole.after + len(whole.values) if whole.size else op.after
            if last <= reached:  # only a damaged index gives rows out of order
                continue
            if last - count > reached:
                resume = last - count, offset
                break
            if not isinstance(body, bytes) or crc32(body) != crc:
                resume = last, offset + size
                break
            if not whole.size:
                whole.after, whole.offset = last - count, offset
            stamps, keys, values = _decode(body)
            whole.stamps += stamps
            whole.keys += keys
            whole.values += values
            whole.size += size
            if whole.size >= op.size:
                break
        rows.close()
        if whole.size:
            return whole
        logger.error("%s", self._store.damaged(f"events {op.after + 1} to {resume[0]} of {shown(op.log[1])}"))
        return Gap(*resume, "the node's data file is damaged")

    def locate(self, op: ops.Locate) -> ops.Place | None:
        """Finds a position, and checks that it still means the same event.

        A power cut or a restored backup takes back the last events, and their numbers are then used again. So an epoch
        names the run (one opening of the file) that gave the position out. The position is valid only if that is one
        of this file's runs, and the event was not written by a later run.
        """
        log = self.by_key.get(op.log)
        id, _, name = op.epoch.partition(b".")
        run = self._store.runs.get(name)
        if log is None or id != b"%x" % log.id or op.number > log.head or not run:
            return None
        db = self._store.db
        rows = f"records WHERE log = ? AND last >= ? AND {RECORD_INTACT}"
        query = f"SELECT run, offset, stamp FROM {rows} ORDER BY last LIMIT 1"
        if op.number > log.start:
            written_in = db.execute(query, (log.id, op.number)).fetchone()
        else:
            written_in = db.execute("SELECT run FROM logs WHERE id = ? AND floor = ?", (log.id, op.number)).fetchone()
        if written_in and written_in[0] > run:
            return None
        following = db.execute(query, (log.id, op.number + 1)).fetchone()
        return ops.Place(*following[1:]) if following else ops.Place(log.head_offset, self._clock.now())


def _split(whole: Record) -> Iterator[Record]:
    offsets, start = list(accumulate(weights(whole.keys, whole.values), initial=whole.offset)), 0
    while start < len(whole.values):
        end = min(bisect_left(offsets, offsets[start] + RECORD_BYTES, start), len(whole.values))
        columns = whole.stamps[start:end], whole.keys[start:end], whole.values[start:end]
        yield Record(whole.after + start, offsets[start], offsets[end] - offsets[start], *columns)
        start = end
