"""Stored cursors: the positions of durable receivers. They live in SQLite alone, inside the open transaction.

An expired cursor is set aside, under its log's id negated, so that trimming a busy log does not have to read it. At
`MAX_CURSORS`, expired cursors are deleted to make room for new ones. Each leaves a short hash of its name, so that it
is not taken for a new cursor if its receiver returns. Its position is then unknown, and the receiver gets `Loss`.
"""

from zlib import crc32

from seawall.base.names import shown
from seawall.engine import contract as ops
from seawall.engine.clock import Clock
from seawall.engine.embedded.integrity import checksum
from seawall.engine.embedded.logs import Log, Logs
from seawall.engine.embedded.store import Store
from seawall.errors import Full, TakenOver

MAX_CURSORS = 100_000

_OF_LOG = "log IN (:log, -:log)"
_SAVE = f"""
UPDATE cursors SET log = :log, number = ifnull(:number, number), expires = :now + ttl,
                   crc = checksum(:log, name, ifnull(:number, number), claim, ttl, :now + ttl)
WHERE {_OF_LOG} AND name = :name AND claim = :claim
"""
_SET_ASIDE = """
UPDATE cursors SET log = -log, crc = checksum(-log, name, number, claim, ttl, expires) WHERE log > 0 AND expires <= ?
"""
_OLDEST_EXPIRED = """
SELECT logs.name, cursors.name FROM cursors JOIN logs ON abs(log) = id WHERE expires <= ? ORDER BY expires LIMIT ?
"""
_HASH_BITS = 24
_UNKNOWN = -1
"""The number of a cursor that was forgotten and has returned, until its receiver acknowledges the loss."""


class Cursors:
    """Runs the operations on stored cursors, and tells retention which events they keep."""

    def __init__(self, store: Store, clock: Clock, logs: Logs) -> None:
        self._db, self._clock, self._logs = store.db, clock, logs

    def claim(self, op: ops.ClaimCursor) -> ops.StoredCursor:
        now, log = self._clock.now(), self._logs.ensure((ops.TOPICS, op.topic))
        query = f"SELECT number, claim FROM cursors WHERE {_OF_LOG} AND name = :name"
        stored = self._db.execute(query, {"log": log.id, "name": op.name}).fetchone()
        number, claim = stored or (_UNKNOWN if self._was_forgotten(op.topic, op.name) else self._logs.head(log), 0)
        if op.claim and op.claim != claim:
            raise _taken_over(op.name)
        if claim:
            self._delete(log, op.name)
        else:
            self._make_room(now)
        self._clock.stamp += 1
        claim, ttl = op.claim or max(self._clock.stamp, claim + 1), op.ttl * 1000
        row = (log.id, op.name, number, claim, ttl, now + ttl)
        self._db.execute("INSERT INTO cursors VALUES (?, ?, ?, ?, ?, ?, ?)", (*row, checksum(*row)))
        return self._described(log, op.name, number, claim, now + ttl)

    def save(self, op: ops.SaveCursor) -> int:
        log = self._logs.by_key.get((ops.TOPICS, op.topic))
        if log:
            self._logs.touch(log)
            number = None if op.number is None else min(op.number, self._logs.head(log))
            values = {"number": number, "now": self._clock.now(), "log": log.id, "name": op.name, "claim": op.claim}
            if self._db.execute(_SAVE, values).rowcount:
                return 1
        raise _taken_over(op.name)

    def drop(self, op: ops.DropCursor) -> int:
        log = self._logs.by_key.get((ops.TOPICS, op.topic))
        if not log:
            return 0
        self._logs.touch(log)
        return self._delete(log, op.name)

    def all(self, op: ops.ListCursors) -> list[ops.StoredCursor]:
        query = "SELECT logs.name, cursors.name, number, claim, expires FROM cursors JOIN logs ON log = id"
        rows = self._db.execute(f"{query} WHERE expires > ?", (self._clock.now(),))
        return [self._described(self._logs.by_key[ops.TOPICS, topic], *row) for topic, *row in rows]

    def _described(self, log: Log, name: bytes, number: int, claim: int, expires: int) -> ops.StoredCursor:
        epoch, number = (ops.UNKNOWN_EPOCH, log.start) if number == _UNKNOWN else (log.epoch, number)
        return ops.StoredCursor(log.key[1], name, epoch, number, self._logs.head(log), claim, expires)

    def lowest(self, log: Log) -> int | None:
        """The lowest number among the log's unexpired cursors, or `None`. The events after it must be kept."""
        query = "SELECT min(number) FROM cursors WHERE log = ? AND expires > ?"
        number: int | None = self._db.execute(query, (log.id, self._clock.now())).fetchone()[0]
        return number

    def remembers(self, log: Log) -> bool:
        """Whether the log has a stored cursor, even an expired one, whose number must keep its meaning."""
        return bool(self._db.execute(f"SELECT 1 FROM cursors WHERE {_OF_LOG} LIMIT 1", {"log": log.id}).fetchone())

    def expire(self) -> None:
        now = self._clock.now()
        query = "SELECT DISTINCT logs.name FROM cursors JOIN logs ON log = id WHERE expires <= ?"
        for (topic,) in self._db.execute(query, (now,)):
            self._logs.touch(self._logs.by_key[ops.TOPICS, topic])
        self._db.execute(_SET_ASIDE, (now,))

    def _delete(self, log: Log, name: bytes) -> int:
        query = f"DELETE FROM cursors WHERE {_OF_LOG} AND name = :name"
        return self._db.execute(query, {"log": log.id, "name": name}).rowcount

    def _make_room(self, now: int) -> None:
        """At the limit, deletes the oldest expired cursors. Finding them scans the table, so 1% go at once."""
        (count,) = self._db.execute("SELECT count(*) FROM cursors").fetchone()
        if count < MAX_CURSORS:
            return
        oldest = self._db.execute(_OLDEST_EXPIRED, (now, max(1, MAX_CURSORS // 100))).fetchall()
        if not oldest:
            raise Full(f"the node has {MAX_CURSORS:,} durable receivers: remove some with `seawall forget`")
        for topic, name in oldest:
            log = self._logs.by_key[ops.TOPICS, topic]
            self._delete(log, name)
            self._logs.touch(log)
            self._db.execute("INSERT OR IGNORE INTO forgotten_cursors VALUES (?)", (_hash(topic, name),))

    def _was_forgotten(self, topic: bytes, name: bytes) -> bool:
        """Whether a cursor of this name was deleted to make room.

        There are no false negatives. Each 100,000 deleted cursors give false positives for about 1 new name in 170.
        """
        query = "SELECT 1 FROM forgotten_cursors WHERE hash = ?"
        return bool(self._db.execute(query, (_hash(topic, name),)).fetchone())


def _hash(topic: bytes, name: bytes) -> int:
    return crc32(name, crc32(topic)) % (1 << _HASH_BITS)


def _taken_over(name: bytes) -> TakenOver:
    return TakenOver(f"the durable receiver {shown(name)} was taken over by a newer subscription, or removed")
