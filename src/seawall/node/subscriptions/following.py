"""The logs that this node follows, each with its one feed, however many receivers it has.

A feed outlives its last receiver for a while, so that a watcher who reconnects can resume without a snapshot.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any

from seawall.base.limits import MAX_TIMEOUT_S
from seawall.base.records import Gap, Page, Record
from seawall.engine import contract as ops
from seawall.errors import Error, Overloaded, Unavailable
from seawall.feeds.batch import Cursor
from seawall.feeds.feed import Feed
from seawall.feeds.hub import Hub
from seawall.node.calls import call

LINGER_US = 30_000_000
READ_AGAIN_AFTER_S = 0.2
MAX_LEFT_TOPICS = 1000
"""How many topics linger after their last receiver has left. The engine cannot evict a topic that is followed."""
RELEASES_PER_TICK = 500
"""How many unused feeds a tick releases. It takes a quarter of those due if that is more, so it always catches up."""


class Source:
    """One of the engine's logs, as its feed reads it."""

    __slots__ = ("_engine", "_released", "direct", "epoch", "followed", "log")

    def __init__(self, engine: ops.Engine, log: ops.LogId, epoch: bytes) -> None:
        self._engine, self.log, self.epoch = engine, log, epoch
        self._released = self.followed = False
        """`followed` is whether the engine follows the log by name, and not only while a pattern matches it."""
        self.direct = 0
        """How many of its receivers asked for it by name."""

    def read(self, after: int, size: int, done: Callable[[Record | Gap | Error], None]) -> None:
        """Reads the log, and retries while the engine is unavailable: the events are still there, only late."""

        def answered(results: list[Any]) -> None:
            if isinstance(results[0], Unavailable | Overloaded) and not self._released:
                asyncio.get_running_loop().call_later(READ_AGAIN_AFTER_S, self.read, after, size, done)
            else:
                done(results[0])

        self._engine.read([ops.Read(self.log, after, size)], answered)

    def snapshot(self, cursor: int, count: int, done: Callable[[Page | Error], None]) -> None:
        self._engine.read([ops.Snapshot(self.log, cursor, count)], lambda results: done(results[0]), MAX_TIMEOUT_S)

    def pin(self, after: int) -> None:
        if not self._released:
            self._engine.pin(self.log, after)

    def release(self, tell_engine: bool = True) -> None:
        self._released = True
        if tell_engine:
            self._engine.release(self.log)


class Followed(Feed):
    """The feed of one of the engine's logs."""

    __slots__ = ()
    source: Source

    def use_epoch(self, epoch: bytes) -> None:
        """Tells the receivers that the positions of later events have a new epoch."""
        self.source.epoch = epoch
        for receiver in self.receivers:
            if receiver.notices:
                receiver.link.say(receiver.notices.epoch(epoch))


class Following:
    """Opens and releases the node's feeds."""

    def __init__(self, engine: ops.Engine, hub: Hub) -> None:
        self.feeds: dict[ops.LogId, Followed] = {}
        self._engine, self._hub = engine, hub
        self._unused: dict[Followed, int] = {}  # the stamp at which to release each, the soonest first
        self._opening: Counter[ops.LogId] = Counter()  # the `Follow`s under way
        self._catching_up: dict[ops.LogId, list[ops.Done]] = {}  # who waits for the check after the one under way
        self._left: dict[Followed, None] = {}  # the topics in `_unused` that a receiver has left

    async def open(self, logs: Sequence[ops.LogId], timeout: float = ops.TIMEOUT_S) -> list[Followed]:
        """The feeds of these logs. The engine is asked to follow those that it does not yet follow by name."""

        def follow(batch: Sequence[ops.Op], done: ops.Done, timeout: float) -> None:
            # The feeds are made in the callback: a record may come before this coroutine runs again.
            self._opening.update(missing)
            self._engine.write(batch, lambda results: done(list(map(self._opened, missing, results))), timeout)

        for feed in filter(None, map(self.feeds.get, logs)):
            self.mark_unused(feed, opening=True)
        while missing := [log for log in logs if log not in self.feeds or not self.feeds[log].source.followed]:
            await call(follow, *map(ops.Follow, missing), timeout=timeout)
        return [self.feeds[log] for log in logs]

    async def catch_up(self, log: ops.LogId, timeout: float) -> None:
        """Returns once this node has every change to a followed map that any node had before the call.

        Callers that arrive during one request to the engine share the next, so many watchers make only a few requests.
        """

        def join(batch: Sequence[ops.Op], done: ops.Done, timeout: float) -> None:
            if log in self._catching_up:
                self._catching_up[log].append(done)
            else:
                self._ask_engine(log, [done])

        try:
            async with asyncio.timeout(timeout):
                await call(join)
        except TimeoutError:
            raise Unavailable("the node could not catch up with the map's changes in time") from None

    def _ask_engine(self, log: ops.LogId, waiting: list[ops.Done]) -> None:
        def answered(results: list[Any]) -> None:
            for done in waiting:
                done(results)
            if later := self._catching_up.pop(log):
                self._ask_engine(log, later)

        self._catching_up[log] = []
        self._engine.read([ops.Locate(log, ops.UNKNOWN_EPOCH, 0)], answered)

    def _opened(self, log: ops.LogId, extent: Any) -> Any:
        self._opening[log] -= 1
        if not self._opening[log]:
            del self._opening[log]
        if isinstance(extent, ops.Extent):
            feed = self.heard_of(log, extent.epoch, extent.head, extent.head_offset)
            feed.trimmed(extent.start, extent.start_offset)
            feed.source.followed = True
            self.mark_unused(feed, opening=True)
        return extent

    def heard_of(self, log: ops.LogId, epoch: bytes, head: int, offset: int) -> Followed:
        """The feed of a log that is known to end at event `head`.

        A feed that ends elsewhere is replaced. That happens when only a pattern kept it, and records came after the
        pattern was removed.
        """
        feed = self.feeds.get(log)
        if feed is None or feed.head.number != head:
            self.break_off(log, "the node missed some of this feed's events")
            cursor, source = Cursor(head, offset, self._hub.now()), Source(self._engine, log, epoch)
            feed = self.feeds[log] = Followed(self._hub, source, log[0] != ops.TOPICS, Cursor(0, 0, 0), cursor)
        return feed

    def break_off(self, log: ops.LogId, reason: str) -> None:
        """Drops the feed of a log that the engine no longer follows, and ends its receivers.

        Those that can resume do so, and learn then what they have lost.
        """
        if feed := self.feeds.pop(log, None):
            feed.source.release(tell_engine=False)
            for receiver in list(feed.receivers):
                receiver.end(Unavailable(reason))

    def release_in_engine(self, log: ops.LogId) -> None:
        """Has the engine stop following a log, before `break_off`. If a new feed is being opened on it, it goes on."""
        if log not in self._opening:
            self._engine.release(log)

    def mark_unused(self, feed: Followed, opening: bool = False) -> None:
        """Schedules the feed's release, which does not happen if it has receivers by then."""
        self._unused.pop(feed, None)
        self._left.pop(feed, None)
        if feed.source.followed:
            self._unused[feed] = self._hub.now() + LINGER_US
            if not (opening or feed.is_map):
                self._left[feed] = None
            if len(self._left) > MAX_LEFT_TOPICS:
                self._stop_lingering(next(iter(self._left)))
        elif not feed.receivers:
            self._release(feed)

    def tick(self) -> None:
        self._hub.note_source_lag(self._engine.health().lag, (feed for feed in self.feeds.values() if feed.is_map))
        now = self._hub.now()
        due = list(takewhile(lambda feed: self._unused[feed] <= now, self._unused))
        for feed in due[: max(RELEASES_PER_TICK, len(due) // 4)]:
            self._stop_lingering(feed)

    def _stop_lingering(self, feed: Followed) -> None:
        del self._unused[feed]
        self._left.pop(feed, None)
        if not feed.receivers:
            self._release(feed)

    def _release(self, feed: Followed) -> None:
        if self.feeds.get(feed.source.log) is feed:
            del self.feeds[feed.source.log]
            feed.source.release()
