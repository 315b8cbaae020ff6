"""Durable receivers: a stored cursor for each id, held by at most one subscription in the fabric at a time."""

from itertools import chain
from typing import Any

from seawall.engine import contract as ops
from seawall.errors import TakenOver
from seawall.events import DurableInfo
from seawall.node.calls import call, ignore
from seawall.node.peers import Peers
from seawall.node.subscription import Subscription
from seawall.wire.names import format_position, readable, shown

RENEW_EVERY = 10_000_000
REMOVED = 1 << 62
"""Stands for a claim that beats any other."""


class Durables:
    def __init__(self, engine: ops.Engine, peers: Peers, expiry: float) -> None:
        self._engine, self._peers = engine, peers
        self._ttl = round(expiry * 1000)
        self._holders: dict[tuple[bytes, bytes], Subscription] = {}
        self._unsaved: dict[Subscription, ops.Op] = {}
        self._renewed = engine.now()
        peers.handle("claimed", tuple[bytes, bytes, int], self._claimed_elsewhere)
        peers.handle("holders", None, lambda sender, body: list(self._holders))

    async def claim(self, topic: bytes, name: bytes, claim: int, timeout: float) -> ops.StoredCursor:
        op = ops.ClaimCursor(topic, name, self._ttl, claim)
        cursor: ops.StoredCursor = (await call(self._engine.write, op, timeout=timeout))[0]
        return cursor

    def hold(self, subscription: Subscription, name: bytes) -> None:
        key = subscription.log[1], name
        self._peers.tell("claimed", (*key, subscription.claim))
        older = self._holders.get(key)
        if older and older.claim > subscription.claim:
            older, subscription = subscription, older
        self._holders[key] = subscription
        if older:
            older.end(_taken_over(name, subscription.claim))

    def let_go(self, subscription: Subscription, name: bytes) -> None:
        topic = subscription.log[1]
        if save := self._unsaved.pop(subscription, None):
            self._engine.write([save], ignore)
        if self._holders.get((topic, name)) is subscription:
            del self._holders[topic, name]
            self._engine.write([ops.SaveCursor(topic, name, subscription.claim, None)], ignore)

    def save_soon(self, subscription: Subscription, name: bytes, number: int) -> None:
        """For a receiver that does not wait to hear. However often it asks, that is one write a tick."""
        self._unsaved[subscription] = ops.SaveCursor(subscription.log[1], name, subscription.claim, number)

    async def remove(self, topic: bytes, name: bytes) -> int:
        removed: int = (await call(self._engine.write, ops.DropCursor(topic, name)))[0]
        self._end(topic, name, REMOVED)
        self._peers.tell("claimed", (topic, name, REMOVED))
        return removed

    async def all(self) -> list[DurableInfo]:
        (cursors,) = await call(self._engine.read, ops.ListCursors())
        elsewhere = await self._peers.ask_others("holders", None, list[tuple[bytes, bytes]]) if cursors else []
        held = {*self._holders, *chain.from_iterable(elsewhere)}
        return [
            DurableInfo(
                topic=readable(cursor.topic),
                id=readable(cursor.name),
                position=format_position(cursor.epoch, cursor.number).decode(),
                lag_events=cursor.head - cursor.number,
                connected=(cursor.topic, cursor.name) in held,
                expires_in=round((cursor.expires - self._engine.now()) / 1e6, 3),
            )
            for cursor in cursors
        ]

    def tick(self) -> None:
        """A durable receiver that is connected does not expire, however quiet its topic."""
        now = self._engine.now()
        if self._unsaved:
            self._engine.write(list(self._unsaved.values()), ignore)
            self._unsaved.clear()
        if self._holders and now - self._renewed > min(RENEW_EVERY, self._ttl * 1000 // 4):
            self._renewed = now
            renewals = [ops.SaveCursor(*key, holder.claim, None) for key, holder in self._holders.items()]

            def renewed(results: list[Any]) -> None:
                for renewal, result in zip(renewals, results, strict=True):
                    if isinstance(result, TakenOver):  # and word of it was lost
                        self._end(renewal.topic, renewal.name, renewal.claim + 1)

            self._engine.write(renewals, renewed)

    def _claimed_elsewhere(self, node: str, claimed: tuple[bytes, bytes, int]) -> None:
        if node != self._engine.node:
            self._end(*claimed)

    def _end(self, topic: bytes, name: bytes, claim: int) -> None:
        """Ends the holder here, if its claim is older."""
        holder = self._holders.get((topic, name))
        if holder and holder.claim < claim:
            del self._holders[topic, name]
            holder.end(_taken_over(name, claim))


def _taken_over(name: bytes, claim: int) -> TakenOver:
    if claim == REMOVED:
        return TakenOver(f"the durable receiver {shown(name)} was removed")
    return TakenOver(f"a newer subscription took over the durable receiver {shown(name)}")
