"""Stored cursors: the positions of durable receivers. They live in SQLite alone, inside the open transaction."""

from seawall.engine import contract as ops
from seawall.engine.clock import Clock
from seawall.engine.embedded.checksums import checksum
from seawall.engine.embedded.logs import Log, Logs
from seawall.engine.embedded.store import Store
from seawall.errors import Full, TakenOver
from seawall.wire.names import shown

MAX_CURSORS = 100_000

_SAVE = """
UPDATE cursors SET number = ifnull(:number, number), expires = :now + ttl,
                   crc = checksum(log, name, ifnull(:number, number), claim, ttl, :now + ttl)
WHERE log = :log AND name = :name AND claim = :claim
"""


class Cursors:
    def __init__(self, store: Store, clock: Clock, logs: Logs) -> None:
        self._db, self._clock, self._logs = store.db, clock, logs

    def claim(self, op: ops.ClaimCursor) -> ops.StoredCursor:
        now, log = self._clock.now(), self._logs.ensure((ops.TOPICS, op.topic))
        query = "SELECT number, claim FROM cursors WHERE log = ? AND name = ? AND expires > ?"
        number, claim = self._db.execute(query, (log.id, op.name, now)).fetchone() or (self._logs.head(log), 0)
        if op.claim and op.claim != claim:
            raise _taken_over(op.name)
        if not claim and self._db.execute("SELECT count(*) FROM cursors").fetchone()[0] >= MAX_CURSORS:
            raise Full(f"the node has {MAX_CURSORS:,} durable receivers: remove some")
        self._clock.stamp += 1
        claim, ttl = op.claim or max(self._clock.stamp, claim + 1), op.ttl * 1000
        row = (log.id, op.name, number, claim, ttl, now + ttl)
        self._db.execute("INSERT OR REPLACE INTO cursors VALUES (?, ?, ?, ?, ?, ?, ?)", (*row, checksum(*row)))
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
        query = "DELETE FROM cursors WHERE log = ? AND name = ? AND expires > ?"
        return self._db.execute(query, (log.id, op.name, self._clock.now())).rowcount if log else 0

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

    def expire(self) -> None:
        self._db.execute("DELETE FROM cursors WHERE expires <= ?", (self._clock.now(),))


def _taken_over(name: bytes) -> TakenOver:
    return TakenOver(f"the durable receiver {shown(name)} was taken over by a newer subscription, or removed")
