"""The short way to a feed's few receivers: a small record is encoded as it comes, and left with their links.

With many topics and few receivers on each, there is nothing to share or to batch, and caching a record and scheduling
its receivers would cost several times as much as sending it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from seawall.base.records import Record
from seawall.feeds.budget import SMALL_WRITE_BYTES

if TYPE_CHECKING:
    from seawall.feeds.feed import Feed

FEW_RECEIVERS = 4


def hand_over(feed: Feed, record: Record) -> bool:
    """Serves all the receivers, who have had everything before the record, or else none. Returns which."""
    receivers, size, stamp, count = feed.receivers, record.size, record.stamps[0], len(record.values)
    if size > SMALL_WRITE_BYTES or stamp != record.stamps[-1] or feed.hub.budget.tight:
        return False  # another feed's events could belong between two stamps
    for receiver in receivers:
        window = receiver.window
        if not (receiver.plain and receiver.link.can_gather()) or (window and window.credit < count):
            return False
    first, format, frame = record.after + 1, None, b""
    for receiver in receivers:
        if receiver.framing.format != format:
            format, numbers = receiver.framing.format, range(first, first + count)
            frame = b"".join(receiver.framing.encode(numbers, record.stamps, record.keys, record.values))
        header = receiver.notices.header(feed.hub.now(), first, count) if receiver.notices else b""
        receiver.link.gather(header + frame, count, size, stamp)
        if receiver.window:
            receiver.window.spend(count, size, stamp, feed.hub.now())
        receiver.cursor = feed.head
    return True
