"""Inline delivery: the fast path to a feed's few receivers.

A small record is encoded at once, and left with their links. With many topics and few receivers on each, there is
little to share or to batch. Caching a record and scheduling its receivers would then cost several times as much as
sending it.
"""

# mypyc: compile

from typing import Final

from librt.strings import BytesWriter
from mypy_extensions import i64

from seawall.base.records import Record
from seawall.feeds.reader import Reader
from seawall.wire.resp.framing import Framing

FEW_RECEIVERS: Final = 64


def deliver_inline(receivers: list[Reader], idle: i64, record: Record) -> i64:
    """Sends `record` to those of the first `idle` receivers that can take it now. They must all be caught up.

    Moves those to the front of the list, and returns how many they are.
    """
    feed = receivers[0].feed
    count, size, stamp = len(record.values), record.size, record.stamps[0]
    one_stamp = count == 1 or stamp == record.stamps[-1]
    served: i64 = 0
    now, format, frame = 0, b"", b""
    for place in range(idle):
        receiver = receivers[place]
        link, window, framing = receiver.link, receiver.window, receiver.framing
        if not (receiver.plain and link.can_gather(one_stamp)) or (window is not None and window.credit < count):
            continue
        if not served or framing.format != format:
            format, frame = framing.format, _encoded(framing, feed.name, record)
        if window is not None or receiver.notices is not None:  # a Redis subscriber needs no reading of the clock
            now = now or feed.hub.now()
            feed.activate()
        if receiver.notices is not None:
            link.gather(receiver.notices.header(now, record.after + 1, count), 0, 0, stamp)
        link.gather(frame, count, size, stamp)
        receiver.advance(feed.head, count, size, stamp, now)
        receiver.move_to(receivers, served)
        served += 1
    return served


def _encoded(framing: Framing, name: bytes, record: Record) -> bytes:
    out = BytesWriter()
    for index in range(i64(len(record.values))):
        framing.write(out, name, record.after + index + 1, record, index)
    return out.getvalue()
