"""A receiver's figures: always, offered = delivered + conflated + lost + lag."""

from seawall.base.records import EVENT_OVERHEAD_BYTES
from seawall.feeds.batch import Cursor
from seawall.feeds.feed import Feed
from seawall.feeds.window import Window


class Account:
    """A cursor in a feed, and what became of each event that it has passed."""

    __slots__ = ("_lost", "_start", "conflated", "cursor", "feed", "window")

    def __init__(self, feed: Feed, cursor: Cursor, window: Window | None) -> None:
        self.feed, self.window = feed, window
        self.cursor = feed.head if cursor.number == feed.head.number else cursor
        self.conflated = self._lost = 0
        self._start = cursor.number

    @property
    def offered(self) -> int:
        return self.feed.head.number - self._start

    @property
    def lost(self) -> int:
        return self._lost + (self.window.stale if self.window else 0)

    @property
    def delivered(self) -> int:
        return self.offered - self.conflated - self.lost - self.lag_events

    @property
    def unsent(self) -> int:
        return self.feed.head.number - self.cursor.number

    @property
    def lag_events(self) -> int:
        return self.unsent + (self.window.events if self.window else 0)

    @property
    def lag_bytes(self) -> int:
        size = self.feed.head.offset - self.cursor.offset + (self.window.size if self.window else 0)
        return max(0, size - EVENT_OVERHEAD_BYTES * self.lag_events)

    def lag_seconds(self, now: int) -> float:
        oldest = self.window and self.window.oldest
        if not oldest and self.cursor is not self.feed.head:
            oldest = self.cursor.stamp
        return max(0, now - oldest) / 1e6 if oldest else 0.0
