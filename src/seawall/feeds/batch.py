"""Batches of events, encoded once for each wire format, and the spans of them that one write carries."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, Final

from seawall.base.records import Record, weights
from seawall.feeds.budget import Budget
from seawall.wire.resp.framing import Framing

BATCH_OVERHEAD_BYTES: Final = 700
NEVER: Final = 1 << 62
"""Stands for no limit, on a count or on a stamp."""


class Cursor:
    """The position after event `number`.

    `offset` is the weight of all the events up to it, and `stamp` is the time of the next. Receivers at the same
    position share one cursor. So setting the head's `stamp`, when the next event comes, sets it for all of them.
    """

    __slots__ = ("number", "offset", "stamp")

    def __init__(self, number: int, offset: int, stamp: int) -> None:
        self.number = number
        self.offset = offset
        self.stamp = stamp


def between(start: Cursor, end: Cursor, number: int) -> Cursor:
    """A cursor after event `number`, which lies between `start` and `end` and need not be cached.

    Its offset is interpolated, and its stamp is no later than the true one.
    """
    if number >= end.number:
        return end
    share = (number - start.number) / (end.number - start.number)
    return Cursor(number, start.offset + int(share * (end.offset - start.offset)), start.stamp)


class Batch:
    """A record in a feed's cache. It holds nothing particular to a receiver, and can be cut at any event."""

    __slots__ = ("_budget", "_cuts", "_frames", "_offsets", "_on_evict", "after", "count", "end", "record")

    def __init__(self, record: Record, end: Cursor, budget: Budget, on_evict: Callable[["Batch"], None]) -> None:
        self.record = record
        self.after = record.after
        self.count = len(record.values)
        self.end = end
        self._budget: Budget | None = budget
        self._on_evict = on_evict
        self._frames: dict[bytes, bytes] = {}
        self._cuts: dict[bytes, Sequence[int]] = {}
        self._offsets: Sequence[int] | None = None

    def evict(self) -> None:
        if self._budget:
            self._budget.refund(self)
            self._budget = None
            self._on_evict(self)

    def frame(self, framing: Framing, start: int, stop: int) -> bytes:
        """The encoded events from index `start` to before `stop`."""
        whole = stop - start == self.count
        frame = self._frames.get(framing.format)
        if frame is None or not (whole or framing.format in self._cuts):
            numbers = range(self.after + 1, self.end.number + 1)
            pieces = framing.encode(numbers, self.record.stamps, self.record.keys, self.record.values)
            if not whole:
                starts = array("q", accumulate(map(len, pieces), initial=0))
                self._cuts[framing.format] = starts[:: len(pieces) // self.count]  # an event may have several pieces
            if frame is None:
                frame = self._frames[framing.format] = b"".join(pieces)
                if self._budget:
                    self._budget.charge(self, len(frame))
        if whole:
            return frame
        cuts = self._cuts[framing.format]
        return frame[cuts[start] : cuts[stop]]

    def offset(self, index: int) -> int:
        """The weight of all the log's events before the one at `index`."""
        if index == 0:
            return self.record.offset
        return self.end.offset if index == self.count else self._all_offsets()[index]

    def cursor_at(self, index: int) -> Cursor:
        """The place before the event at `index`."""
        if index == self.count:
            return self.end
        return Cursor(self.after + index, self.offset(index), self.record.stamps[index])

    def stop_for(self, start: int, room: int, count: int, until: int) -> int:
        """The index at which a span from `start` ends: at most `count` events, of about `room` in weight.

        None of them is later than the stamp `until`.
        """
        stop = min(self.count, start + count)
        if self.record.stamps[stop - 1] > until:
            stop = bisect_right(self.record.stamps, until, start, stop)
        if stop - start > 1 and self.record.size > 2 * room:
            offsets = self._all_offsets()
            stop = bisect_left(offsets, offsets[start] + room, start, stop)
        return stop

    def _all_offsets(self) -> Sequence[int]:
        if self._offsets is None:
            record = self.record
            self._offsets = array("q", accumulate(weights(record.keys, record.values), initial=record.offset))
        return self._offsets


class Span:
    """Consecutive events from one or more batches, for one write.

    `numbers` and `stamp` are those of the first event.
    """

    __slots__ = ("_frames", "count", "end", "numbers", "parts", "size", "stamp")

    def __init__(self, parts: list[tuple[Batch, int, int]]) -> None:
        (first, start, _), (last, _, stop) = parts[0], parts[-1]
        self.parts = parts
        self.numbers = first.after + start + 1
        self.stamp = first.record.stamps[start]
        self.end = last.cursor_at(stop)
        self.count = self.end.number - self.numbers + 1
        self.size = self.end.offset - first.offset(start)
        self._frames: dict[bytes, bytes] = {}

    def frame(self, framing: Framing) -> bytes:
        frame = self._frames.get(framing.format)
        if frame is None:
            frame = b"".join([batch.frame(framing, start, stop) for batch, start, stop in self.parts])
            self._frames[framing.format] = frame
        return frame

    def columns(self) -> tuple[list[int], list[bytes | None], list[Any]]:
        """The events' stamps, keys and values."""
        stamps, keys, values = list[int](), list[bytes | None](), list[Any]()
        for batch, start, stop in self.parts:
            stamps += batch.record.stamps[start:stop]
            keys += batch.record.keys[start:stop]
            values += batch.record.values[start:stop]
        return stamps, keys, values

    def since(self, stamp: int) -> Cursor:
        """The place before the first of these events that is no older than `stamp`, or else their end."""
        for batch, start, stop in self.parts:
            if batch.record.stamps[stop - 1] >= stamp:
                return batch.cursor_at(bisect_left(batch.record.stamps, stamp, start, stop))
        return self.end
