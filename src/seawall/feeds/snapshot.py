"""Brings a watcher to a known state: `Reset`, the map's entries a page at a time, the changes since, and `Synced`.

No copy of the map is made. The source leaves out of later pages whatever has changed since the first, and those keys
come as changes before `Synced`. So no key is missed, and none goes back in time.
"""

from collections.abc import Callable

from seawall.errors import Error
from seawall.feeds.feed import Feed
from seawall.wire.records import Page

PAGE_ENTRIES = 1000


class Snapshot:
    __slots__ = ("_asking", "_cursor", "_feed", "_on_page", "_page", "begun", "reason", "whole_at")

    def __init__(self, feed: Feed, reason: str, on_page: Callable[[], None]) -> None:
        self.reason = reason
        """Why it is needed; empty for a watcher's first."""
        self.begun = False
        self.whole_at: int | None = None
        """Once every page is out, the event by which the watcher has the whole map."""
        self._feed, self._on_page = feed, on_page
        self._cursor = 0
        self._page: tuple[Page | Error, int] | None = None
        self._asking = False

    def begin(self, count: int) -> None:
        """Cuts the snapshot at the feed's head."""
        self.begun = True
        self._ask(count)

    def next_page(self, count: int) -> Page | Error | None:
        """`None` while the source is reading it. `on_page` is called when it has."""
        if not self._page and not self._asking:
            self._ask(count)
        if not self._page:
            return None
        (page, head), self._page = self._page, None
        if isinstance(page, Page):
            self._cursor = page.cursor
            self.whole_at = None if page.cursor else head
        return page

    def _ask(self, count: int) -> None:
        self._asking = True
        self._feed.source.snapshot(self._cursor, max(1, min(count, PAGE_ENTRIES)), self._arrived)

    def _arrived(self, page: Page | Error) -> None:
        self._asking, self._page = False, (page, self._feed.head.number)
        self._on_page()
