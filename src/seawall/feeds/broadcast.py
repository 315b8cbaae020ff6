"""The short way to receivers that keep up: one shared frame, and one write for each.

It serves a receiver that is alone on its connection, is where the others are, and has room. Any other is handed to its
link, which is the general way and several times as costly.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from seawall.feeds.batch import Cursor, Span
from seawall.feeds.budget import SMALL_WRITE_BYTES
from seawall.feeds.faults import log_fault

if TYPE_CHECKING:
    from seawall.feeds.feed import Feed
    from seawall.feeds.receiver import Receiver

BROADCAST_RECEIVERS = 32
_COPIED_BELOW_BYTES = 64 * 1024


class Broadcast:
    __slots__ = ("_cursor", "_feed", "_receivers")

    def __init__(self, feed: Feed, cursor: Cursor, receivers: list[Receiver]) -> None:
        self._feed, self._cursor, self._receivers = feed, cursor, receivers

    def step_live(self, now: int) -> None:
        try:
            self._step(now)
        except Exception:
            log_fault("sending to a group of receivers")
            for receiver in self._receivers:
                receiver.wake()  # by its own link, a fault ends only the receiver that it belongs to

    def _step(self, now: int) -> None:
        feed, cursor = self._feed, self._cursor
        span = feed.shared_span(cursor.number)
        if span is None:
            for receiver in self._receivers:
                receiver.wake()
            return
        served = self._send(span, now)
        feed.hub.totals.note_sent(span.count * len(served), now - span.stamp)
        if span.end is feed.head:
            feed.rest(served)
        elif served and served[0].keeps_up():
            feed.hub.live.append(Broadcast(feed, span.end, served))
        else:
            for receiver in served:
                receiver.wake()

    def _send(self, span: Span, now: int) -> list[Receiver]:
        cursor, end, size, count = self._cursor, span.end, span.size, span.count
        large = size > SMALL_WRITE_BYTES
        wary = large and self._feed.hub.budget.tight
        served, format, frame = [], None, b""
        for receiver in self._receivers:
            link, window = receiver.link, receiver.window
            if (
                receiver.cursor is not cursor
                or not receiver.plain
                or not (send := link.raw_send)
                or (window and (window.credit < count or size > _COPIED_BELOW_BYTES))
                or (wary and not link.trusted())
            ):
                receiver.wake()
                continue
            if receiver.framing.format != format:
                format, frame = receiver.framing.format, span.frame(receiver.framing)
            data = receiver.notices.header(now, span.numbers, count) + frame if receiver.notices else frame
            try:
                if (taken := send(data)) < len(data):
                    link.send_rest(data, taken)
            except OSError:
                link.send_rest(data, 0)
            if large:
                link.sent += size
            if window:
                window.spend(count, size, span.stamp, now)
            receiver.cursor = end
            served.append(receiver)
        return served
