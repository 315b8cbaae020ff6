"""Brings a watcher to a known state: `Reset`, the map's entries a page at a time, the changes since, and `Synced`.

No copy of the map is made. The source leaves out of later pages whatever has changed since the first, and those keys
come as changes before `Synced`. So no key is missed, and none goes back in time.

The changes that queue meanwhile are not the watcher's fault. So `max_lag` and `max_age` leave it alone while it makes
progress, and `Synced`, from which they hold, waits until it has caught up or has shown that it cannot.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from seawall.errors import Error
from seawall.feeds.feed import NEVER
from seawall.wire.records import Page

if TYPE_CHECKING:
    from seawall.feeds.receiver import Receiver

PAGE_ENTRIES = 1000


class Snapshot:
    __slots__ = ("_asking", "_cursor", "_lap_end", "_lap_lag", "_page", "_receiver", "begun", "reason", "whole_at")

    def __init__(self, receiver: Receiver, reason: str) -> None:
        self.reason = reason
        """Why it is needed; empty for a watcher's first."""
        self.begun = False
        self.whole_at: int | None = None
        """Once every page is out, the event by which the watcher has the whole map."""
        self._receiver = receiver
        self._lap_end, self._lap_lag = 0, NEVER
        self._cursor = 0
        self._page: tuple[Page | Error, int] | None = None
        self._asking = False

    def begin(self, count: int) -> None:
        """Cuts the snapshot at the feed's head."""
        self.begun = True
        self._ask(count)

    def next_page(self, count: int) -> Page | Error | None:
        """`None` while the source is reading it. The receiver is woken when it has."""
        if not self._page and not self._asking:
            self._ask(count)
        if not self._page:
            return None
        (page, head), self._page = self._page, None
        if isinstance(page, Page):
            self._cursor = page.cursor
            self.whole_at = None if page.cursor else head
        return page

    def finished(self, now: int) -> bool:
        """Whether `Synced` is due."""
        receiver = self._receiver
        if self.whole_at is None or receiver.mark.number < self.whole_at:
            return False
        max_age, limits_lag = receiver.terms.max_age, receiver.policy.limits_lag
        if not (max_age or limits_lag):
            return True
        if receiver.window and receiver.window.holds_entries:
            return False
        too_far = limits_lag and receiver.lag_events > receiver.terms.max_lag // 2
        too_old = max_age and receiver.lag_seconds(now) > max_age / 2
        return not ((too_far or too_old) and self._gaining())

    def stalled(self, now: int) -> bool:
        """Whether the watcher is paused, or has left what it was sent untaken for as long as makes it slow."""
        receiver, window = self._receiver, self._receiver.window
        since = window.moved if window and not window.empty else receiver.link.blocked_since
        return receiver.state == "paused" or (since > 0 and now - since > receiver.terms.thresholds.seconds * 1e6)

    def _gaining(self) -> bool:
        """A lap ends when it has taken all that there was at its start. Each must be shorter than the last."""
        head, lag = self._receiver.feed.head.number, self._receiver.lag_events
        if head - lag >= self._lap_end:
            if lag >= self._lap_lag:
                return False
            self._lap_end, self._lap_lag = head, lag
        return True

    def _ask(self, count: int) -> None:
        self._asking = True
        self._receiver.feed.source.snapshot(self._cursor, max(1, min(count, PAGE_ENTRIES)), self._arrived)

    def _arrived(self, page: Page | Error) -> None:
        self._asking, self._page = False, (page, self._receiver.feed.head.number)
        self._receiver.wake()
