"""How a receiver reads: at some pace for a while, and then to the end, where every count of it must agree."""

import asyncio
import contextlib
from time import monotonic

from seawall.client.feeds.feed import Feed
from tests.soak.fabrics import TIMEOUT

PACES = "quick", "slow", "stalled", "paused"


class Reading:
    def __init__(self, fabric, name, feed, book):
        self._fabric, self._name, self._feed, self._book = fabric, name, feed, book

    async def at_pace(self, pace, seconds):
        await self._read(seconds / 4, 0)
        if pace == "paused" and isinstance(self._feed, Feed):
            await self._feed.pause()
            await self._read(seconds * 3 / 4, 0)
            await self._feed.resume()
        elif pace in ("paused", "stalled"):
            await self._fabric.rest(seconds * 3 / 4)
        else:
            await self._read(seconds * 3 / 4, 0.02 if pace == "slow" else 0)

    async def settle(self, same_connection=lambda row: False):
        """The node counts by connection, so its figures are compared only if this has been the only one."""
        book = self._book
        await self._read_until(lambda: book.begun, "got nothing")
        with book.writer.held():
            await self._read_until(lambda: book.complete, "did not catch up")
            if book.counts and isinstance(self._feed, Feed):
                stats = self._feed.stats
                assert (stats.delivered, stats.conflated, stats.lost) == book.counts, f"{stats} differs from {book}"
            deadline = monotonic() + TIMEOUT
            while not (row := await self.row()) or row.lag_events:
                assert monotonic() < deadline, f"it has everything, {book}, and is listed as {row}"
                await self._take(0.05)
            if book.counts and same_connection(row):
                listed = row.offered, row.delivered, row.conflated, row.lost
                assert listed == (book.last - book.start, *book.counts), f"{row} differs from {book}"
                self._fabric.counts["listings matched"] += 1

    async def row(self):
        """This receiver in the fabric's listing, all of which is checked on the way."""
        rows = await self._fabric.client.receivers()
        for row in rows:
            parts = row.delivered, row.conflated, row.lost, row.lag_events
            assert min(parts) >= 0 and sum(parts) == row.offered, row
        own = [row for row in rows if row.name == self._name]
        return own[0] if len(own) == 1 else None

    async def _read(self, seconds, delay):
        end = monotonic() + seconds
        while monotonic() < end and not self._fabric.ending.is_set():
            await self._take(0.2, delay)

    async def _read_until(self, condition, failure):
        deadline = monotonic() + TIMEOUT
        while not condition():
            assert monotonic() < deadline, f"it {failure}: {self._book}, listed as {await self.row()}"
            await self._take(0.05)

    async def _take(self, seconds, delay=0):
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while True:
                    self._book.enter(await self._feed.next())
                    self._fabric.counts["events"] += 1
                    if delay:
                        await asyncio.sleep(delay)
