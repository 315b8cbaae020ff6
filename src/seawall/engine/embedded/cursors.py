"""Stored cursors: the positions of durable receivers. They live in SQLite alone, inside the open transaction.

One that has expired is set aside, under its log's id negated, so that trimming a busy log does not have to read it.
"""

from seawall.engine import contract as ops
from seawall.engine.clock import Clock
from seawall.engine.embedded.checksums import checksum
from seawall.engine.embedded.logs import Log, Logs
from seawall.engine.embedded.store import Store
from seawall.errors import Full, TakenOver
from seawall.wire.names import shown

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
_FORGET_OLDEST = """
DELETE FROM cursors WHERE (log, name) IN (SELECT log, name FROM cursors WHERE expires <= ? ORDER BY expires LIMIT ?)
"""


class Cursors:
    def __init__(self, store: Store, clock: Clock, logs: Logs) -> None:
        self._db, self._clock, self._logs = store.db, clock, logs

    def claim(self, op: ops.ClaimCursor) -> ops.StoredCursor:
        now, log = self._clock.now(), self._logs.ensure((ops.TOPICS, op.topic))
        query = f"SELECT number, claim FROM cursors WHERE {_OF_LOG} AND name = :name"
        stored = self._db.execute(query, {"log": log.id, "name": op.name}).fetchone()
        number, claim = stored or (self._logs.head(log), 0)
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
        return ops.StoredCursor(op.topic, op.name, log.epoch, number, self._logs.head(log), claim, now + ttl)

    def save(self, op: ops.SaveCursor) -> int:
        log = self._logs.by_key.get((ops.TOPICS, op.topic))
        if log:
            number = None if op.number is None else min(op.number, self._logs.head(log))
            values = {"number": number, "now": self._clock.now(), "log": log.id, "name": op.name, "claim": op.claim}
            if self._db.execute(_SAVE, values).rowcount:
                return 1
        raise _taken_over(op.name)

    def drop(self, op: ops.DropCursor) -> int:
        log = self._logs.by_key.get((ops.TOPICS, op.topic))
        return self._delete(log, op.name) if log else 0

    def all(self, op: ops.ListCursors) -> list[ops.StoredCursor]:
        query = "SELECT logs.name, cursors.name, number, claim, expires FROM cursors JOIN logs ON log = id"
        cursors = []
        for topic, name, number, claim, expires in self._db.execute(f"{query} WHERE expires > ?", (self._clock.now(),)):
            log = self._logs.by_key[ops.TOPICS, topic]
            cursors.append(ops.StoredCursor(topic, name, log.epoch, number, self._logs.head(log), claim, expires))
        return cursors

    def lowest(self, log: Log) -> int | None:
        """The number after which stored cursors keep the log's events, if it has any."""
        query = "SELECT min(number) FROM cursors WHERE log = ? AND expires > ?"
        number: int | None = self._db.execute(query, (log.id, self._clock.now())).fetchone()[0]
        return number

    def remembers(self, log: Log) -> bool:
        """Whether the log has a stored cursor, even an expired one, whose number must keep its meaning."""
        return bool(self._db.execute(f"SELECT 1 FROM cursors WHERE {_OF_LOG} LIMIT 1", {"log": log.id}).fetchone())

    def expire(self) -> None:
        self._db.execute(_SET_ASIDE, (self._clock.now(),))

    def _delete(self, log: Log, name: bytes) -> int:
        query = f"DELETE FROM cursors WHERE {_OF_LOG} AND name = :name"
        return self._db.execute(query, {"log": log.id, "name": name}).rowcount

    def _make_room(self, now: int) -> None:
        """Finding the oldest reads the whole table, so a hundredth of the room is freed at once."""
        (count,) = self._db.execute("SELECT count(*) FROM cursors").fetchone()
        if count >= MAX_CURSORS and not self._db.execute(_FORGET_OLDEST, (now, max(1, MAX_CURSORS // 100))).rowcount:
            raise Full(f"the node has {MAX_CURSORS:,} durable receivers: remove some")


def _taken_over(name: bytes) -> TakenOver:
    return TakenOver(f"the durable receiver {shown(name)} was taken over by a newer subscription, or removed")
