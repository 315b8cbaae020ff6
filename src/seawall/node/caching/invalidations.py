"""Tells near caches which keys have changed, and the time up to which that list is complete.

Each cache long-polls from its last position, so it cannot miss an invalidation unawares, and a slow cache costs the
node nothing. Waiting caches are answered together in rounds. The more caches wait, the further apart the rounds are.
"""

import asyncio
from time import monotonic

from seawall.base.limits import MIB
from seawall.base.records import Record
from seawall.engine import contract as ops
from seawall.errors import Overloaded
from seawall.node.caching.changed_keys import Changed, ChangedKeys
from seawall.node.subscriptions.following import Followed, Following

MAX_MAPS = 10_000
MAX_BYTES = 32 * MIB
LONGEST_WAIT_S = 10.0
KEPT_SECONDS = 10.0
"""A changed key is remembered for between one and two of these periods, if there is room."""
LEAST_GAP_S, GAP_FOR_EACH_S = 0.005, 0.0001
"""The pause after a round: the least, and how much each waiting cache counts for."""


class _Map:
    """A map that near caches follow: its changed keys, the long polls that wait, and the timer of the next round."""

    __slots__ = ("feed", "keys", "old", "round", "told", "waiters")

    def __init__(self, feed: Followed) -> None:
        self.feed, self.keys = feed, ChangedKeys(feed.head.number)
        self.told = self.old = feed.head.number  # the head at the last round, and at the last tidying
        self.waiters: dict[asyncio.Future[None], None] = {}
        self.round: asyncio.Handle | None = None


class Invalidations:
    """The changed keys of every map that has near caches on this node, within `MAX_BYTES` in all."""

    def __init__(self, engine: ops.Engine, following: Following) -> None:
        self.by_log: dict[ops.LogId, _Map] = {}
        self._engine, self._following = engine, following
        self._loop = asyncio.get_running_loop()
        self._size = 0
        self._tidied_at = monotonic()

    def version(self, log: ops.LogId) -> tuple[bytes, int]:
        """The map's position: a read that starts now sees every change up to it.

        The epoch is empty if no cache follows the map.
        """
        known = self._find(log)
        return (known.keys.epoch, known.keys.head) if known else (b"", 0)

    async def after(
        self, log: ops.LogId, epoch: bytes, number: int, wait: float, timeout: float
    ) -> tuple[Changed, int]:
        """Waits up to `wait` seconds for changes after a position.

        Returns them, and a stamp: every change that was acknowledged before that stamp is included.
        """
        known = await self._open(log, timeout)
        if epoch == known.keys.epoch and number >= known.told:
            known.waiters[woken := self._loop.create_future()] = None
            try:
                await asyncio.wait([woken], timeout=min(wait, LONGEST_WAIT_S))
            finally:
                known.waiters.pop(woken, None)
            known = await self._open(log, timeout)
        return known.keys.since(epoch, number), self._engine.heard_until(wait)

    def appended(self, log: ops.LogId, record: Record) -> None:
        if known := self._find(log):
            self._size -= known.keys.size
            known.keys.add(record)
            self._size += known.keys.size
            known.round = known.round or self._loop.call_soon(self._tell, known)
            while self._size > MAX_BYTES:
                largest = max((each.keys for each in self.by_log.values()), key=lambda keys: keys.size)
                self._size -= largest.size
                largest.shrink(largest.size // 2)
                self._size += largest.size

    def broken(self, log: ops.LogId) -> None:
        """Forgets a map whose feed has ended, and wakes the caches that wait on it."""
        self._find(log)

    def tick(self) -> None:
        if monotonic() - self._tidied_at >= KEPT_SECONDS:
            self._tidied_at = monotonic()
            for known in filter(None, map(self._find, list(self.by_log))):
                known.keys.drop_through(known.old)
                known.old = known.keys.head
            self._size = sum(known.keys.size for known in self.by_log.values())

    async def _open(self, log: ops.LogId, timeout: float) -> _Map:
        """Starts to follow the map if need be. Each call keeps it followed for a while longer."""
        if log not in self.by_log and len(self.by_log) >= MAX_MAPS:
            raise Overloaded(f"the node serves near caches of {MAX_MAPS:,} maps, which is its limit", retry_after=5)
        (feed,) = await self._following.open([log], timeout)
        return self._find(log) or self.by_log.setdefault(log, _Map(feed))

    def _find(self, log: ops.LogId) -> _Map | None:
        """Returns the map's state. It is discarded if the node has stopped following the map, however briefly."""
        known = self.by_log.get(log)
        if known and self._following.feeds.get(log) is not known.feed:
            self._size -= self.by_log.pop(log).keys.size
            self._wake(known)
            return None
        return known

    def _tell(self, known: _Map) -> None:
        """Runs a round: if keys have changed since the last, wakes the waiting caches and schedules the next."""
        known.round = None
        if known.told < known.keys.head:
            known.told = known.keys.head
            known.round = self._loop.call_later(
                max(LEAST_GAP_S, GAP_FOR_EACH_S * len(known.waiters)), self._tell, known
            )
            self._wake(known)

    @staticmethod
    def _wake(known: _Map) -> None:
        waiters, known.waiters = known.waiters, {}
        for woken in waiters:
            woken.set_result(None)
