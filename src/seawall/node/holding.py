"""Makes writers wait while a feed has no room: a `block` receiver is behind, or the node itself is.

They wait in order, for each feed. One whose time runs out gets `Overloaded`, with nothing written.

A `block` receiver's handler frees no room while it waits for a write of its own, so that write goes ahead of the line,
behind only its connection's earlier writes.
"""

import asyncio
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from seawall.engine import contract as ops
from seawall.errors import Overloaded
from seawall.feeds.feed import Feed
from seawall.feeds.hub import Hub
from seawall.node.subscription import Caller, Subscription
from seawall.wire.names import map_of


class Waiter:
    __slots__ = ("batch", "caller", "done", "feeds", "line", "timer")

    def __init__(self, batch: Sequence[ops.Op], done: ops.Done, feeds: dict[Feed, int], caller: Caller | None) -> None:
        self.batch, self.done, self.caller = batch, done, caller
        self.feeds = feeds
        """How many events it would add to each feed that is short of room."""
        self.line: Feed | None = None
        self.timer: asyncio.TimerHandle | None = None


class Holding:
    def __init__(self, engine: ops.Engine, hub: Hub, feeds: Mapping[ops.LogId, Feed]) -> None:
        self.lines: dict[Feed, dict[Waiter, None]] = {}
        self._engine, self._hub, self._feeds = engine, hub, feeds
        self._incoming: Counter[Feed] = Counter()  # let through, and not yet in the feed
        self._ahead: dict[Feed, dict[Subscription, Waiter]] = {}  # each handler's latest write in that line
        self._eased: set[Feed] = set()
        self._loop = asyncio.get_running_loop()

    def write(
        self,
        batch: Sequence[ops.Op],
        done: ops.Done,
        timeout: float,
        caller: Caller | None,
        handlers: Sequence[Subscription],
    ) -> Waiter | None:
        """Returns a waiter, for `cancel`, if the batch has to wait. `handlers` are the receivers that wait for it."""
        waiter = Waiter(batch, done, self._tight_feeds(batch), caller)
        earned = [each for each in handlers if each.feed in waiter.feeds and each.answer(waiter.feeds[each.feed])]
        if self._admit(waiter):
            return None
        for handler in earned:
            if handler.feed is waiter.line:
                self._ahead.setdefault(handler.feed, {})[handler] = waiter
                self.ease(handler.feed)
        waiter.timer = self._loop.call_later(timeout, self._refuse, waiter)
        return waiter

    def cancel(self, waiter: Waiter) -> None:
        if waiter.timer:
            waiter.timer.cancel()
        self._leave_line(waiter)

    def ease(self, feed: Feed) -> None:
        if feed in self.lines and feed not in self._eased:
            self._eased.add(feed)
            self._loop.call_soon(self._release, feed)

    def close(self) -> None:
        """Lets through whoever waits only for the node, and refuses whoever waits for a receiver."""
        for feed, line in list(self.lines.items()):
            for waiter in list(line):
                if any(feed.blockers for feed in waiter.feeds):
                    self._refuse(waiter, feed)
                else:
                    self.cancel(waiter)
                    self._engine.write(waiter.batch, waiter.done)

    def _admit(self, waiter: Waiter, first_at: Feed | None = None) -> bool:
        for feed in waiter.feeds:
            if feed is not first_at and (feed in self.lines or not self._has_room(feed)):
                waiter.line = feed
                self.lines.setdefault(feed, {})[waiter] = None
                return False

        def written(results: list[Any]) -> None:
            self._incoming -= Counter(waiter.feeds)
            for feed in waiter.feeds:
                self.ease(feed)
            waiter.done(results)

        self._incoming.update(waiter.feeds)
        self._engine.write(waiter.batch, written if waiter.feeds else waiter.done)
        return True

    def _leave_line(self, waiter: Waiter) -> None:
        if feed := waiter.line:
            waiter.line = None
            del self.lines[feed][waiter]
            if not self.lines[feed]:
                del self.lines[feed]
                self._ahead.pop(feed, None)

    def _has_room(self, feed: Feed) -> bool:
        return feed.room() > self._incoming[feed]

    def _release(self, feed: Feed) -> None:
        self._eased.discard(feed)
        if feed in self._ahead:
            self._release_handlers(feed)
        line = self.lines.get(feed, {})
        for waiter in list(line) if line and self._has_room(feed) else ():
            if not self._has_room(feed):
                return
            self._let_through(waiter, feed)

    def _release_handlers(self, feed: Feed) -> None:
        waiting = self._ahead[feed] = {each: last for each, last in self._ahead[feed].items() if last.line is feed}
        for last in waiting.values():
            if last.line is feed:
                own = [each for each in self.lines[feed] if each.caller is last.caller]
                earlier = own[: own.index(last)]
                if feed.room(stretched=waiting) > self._incoming[feed] + sum(each.feeds[feed] for each in earlier):
                    for waiter in (*earlier, last):
                        self._let_through(waiter, feed)

    def _let_through(self, waiter: Waiter, feed: Feed) -> None:
        self._leave_line(waiter)
        if self._admit(waiter, first_at=feed):
            self.cancel(waiter)

    def _refuse(self, waiter: Waiter, feed: Feed | None = None) -> None:
        feed = feed or waiter.line
        self.cancel(waiter)
        cause = "a receiver with on_slow='block' is behind" if feed and feed.blockers else "the node is behind"
        waiter.done([Overloaded(f"{cause}, and did not make room in time: nothing was written")] * len(waiter.batch))

    def _tight_feeds(self, batch: Sequence[ops.Op]) -> dict[Feed, int]:
        tight: dict[Feed, int] = {}
        for op in batch:
            for log, count in _events(op).items():
                feed = self._feeds.get(log)
                if feed and (feed in self._hub.gated or feed in self.lines):
                    tight[feed] = tight.get(feed, 0) + count
        return tight


def _events(op: ops.Op) -> Mapping[ops.LogId, int]:
    """How many events an operation may add to each log."""
    match op:
        case ops.Once():
            return _events(op.op)
        case ops.Append():
            return {(ops.TOPICS, op.topic): len(op.values)}
        case ops.Set() | ops.Delete():
            return Counter((op.db, map_of(key)) for key in op.keys)
        case ops.Swap() | ops.Increment():
            return {(op.db, map_of(op.key)): 1}
    return {}
