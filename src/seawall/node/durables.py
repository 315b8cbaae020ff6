"""Durable receivers: a stored cursor for each id, held by at most one subscription at a time."""

from seawall.engine import contract as ops
from seawall.errors import TakenOver
from seawall.events import DurableInfo
from seawall.node.calls import call, ignore
from seawall.node.subscription import Subscription
from seawall.wire.names import format_position, readable, shown


class Durables:
    def __init__(self, engine: ops.Engine, expiry: float) -> None:
        self._engine = engine
        self._ttl = round(expiry * 1000)
        self._holders: dict[tuple[bytes, bytes], Subscription] = {}
        self._renewed = engine.now()

    async def claim(self, topic: bytes, name: bytes, claim: int) -> ops.StoredCursor:
        cursor: ops.StoredCursor = (await call(self._engine.write, ops.ClaimCursor(topic, name, self._ttl, claim)))[0]
        return cursor

    def hold(self, subscription: Subscription, name: bytes) -> None:
        key = subscription.log[1], name
        older = self._holders.get(key)
        if older and older.claim > subscription.claim:
            older, subscription = subscription, older
        self._holders[key] = subscription
        if older:
            older.end(TakenOver(f"a newer subscription took over the durable receiver {shown(name)}"))

    def let_go(self, subscription: Subscription, name: bytes) -> None:
        topic = subscription.log[1]
        if self._holders.get((topic, name)) is subscription:
            del self._holders[topic, name]
            self._engine.write([ops.SaveCursor(topic, name, subscription.claim, None)], ignore)

    async def remove(self, topic: bytes, name: bytes) -> int:
        removed: int = (await call(self._engine.write, ops.DropCursor(topic, name)))[0]
        if holder := self._holders.pop((topic, name), None):
            holder.end(TakenOver(f"the durable receiver {shown(name)} was removed"))
        return removed

    async def all(self) -> list[DurableInfo]:
        (cursors,) = await call(self._engine.read, ops.ListCursors())
        return [
            DurableInfo(
                topic=readable(cursor.topic),
                id=readable(cursor.name),
                position=format_position(cursor.epoch, cursor.number).decode(),
                lag_events=cursor.head - cursor.number,
                connected=(cursor.topic, cursor.name) in self._holders,
                expires_in=round((cursor.expires - self._engine.now()) / 1e6, 3),
            )
            for cursor in cursors
        ]

    def tick(self) -> None:
        """A durable receiver that is connected does not expire, however quiet its topic."""
        now = self._engine.now()
        if self._holders and now - self._renewed > min(60_000_000, self._ttl * 1000 // 4):
            self._renewed = now
            renewals = [ops.SaveCursor(*key, holder.claim, None) for key, holder in self._holders.items()]
            self._engine.write(renewals, ignore)
