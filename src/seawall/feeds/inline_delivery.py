"""Inline delivery: the fast path to a feed's few receivers.

A small record is encoded at once, and left with their links. With many topics and few receivers on each, there is
nothing to share or to batch. Caching a record and scheduling its receivers would then cost several times as much as
sending it.
"""

from collections.abc import Collection

from seawall.base.records import Record
from seawall.feeds.budget import SMALL_WRITE_BYTES
from seawall.feeds.cached_log import CachedLog
from seawall.feeds.reader import Reader, advance

FEW_RECEIVERS = 4


def deliver_inline(feed: CachedLog, receivers: Collection[Reader], record: Record) -> bool:
    """Sends `record` to every receiver without caching it. All must be caught up.

    Returns false, having sent nothing, if any cannot take it now.
    """
    hub, stamps, now = feed.hub, record.stamps, 0
    count, size, stamp = len(record.values), record.size, stamps[0]
    if size > SMALL_WRITE_BYTES or (count > 1 and stamp != stamps[-1]) or hub.budget.tight:
        return False  # with two stamps, an ordered link might have to put another feed's events between them
    for receiver in receivers:
        if not (receiver.plain and receiver.link.can_gather()):
            return False
        if receiver.window:  # a Redis subscriber has none, and so needs no reading of the clock
            if receiver.window.credit < count:
                return False
            now = now or hub.now()
    first, format, frame = record.after + 1, None, b""
    numbers = (first,) if count == 1 else range(first, first + count)  # a tuple costs far less to make
    for receiver in receivers:
        framing = receiver.framing
        if format is None or framing.format != format:
            format = framing.format
            frame = b"".join(framing.encode(numbers, stamps, record.keys, record.values))
        data = receiver.notices.header(now or hub.now(), first, count) + frame if receiver.notices else frame
        receiver.link.gather(data, count, size, stamp)
    advance(receivers, hub.totals, feed.head, count, size, stamp, now)
    return True
