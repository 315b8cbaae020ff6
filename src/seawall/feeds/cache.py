"""One feed's cached batches: in order, never overlapping, with holes wherever the budget made room."""

from bisect import bisect_right

from seawall.base.records import Record, weight
from seawall.feeds.batch import BATCH_OVERHEAD_BYTES, Batch, Cursor, Span
from seawall.feeds.budget import Budget


class Cache:
    """A feed's batches, sorted by event number so that the one after any cursor is found by bisection."""

    __slots__ = ("_afters", "_batches", "_budget")

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._batches: list[Batch] = []
        self._afters: list[int] = []

    def append(self, record: Record, end: Cursor) -> None:
        self._insert(len(self._batches), record, end)

    def fill(self, record: Record, after: int, head: Cursor) -> None:
        """Caches the part of a record from the source that fits the hole at event `after + 1`, if there is one."""
        index = bisect_right(self._afters, after)
        low = max(record.after, self._batches[index - 1].end.number if index else 0)
        high = min(record.after + len(record.values), self._afters[index] if index < len(self._afters) else head.number)
        if not low <= after < high:
            return
        start, stop = low - record.after, high - record.after
        stamp = record.stamps[min(stop, len(record.stamps) - 1)]
        if stop - start < len(record.values):
            offset = record.offset + weight(record.keys[:start], record.values[:start])
            keys, values = record.keys[start:stop], record.values[start:stop]
            record = Record(low, offset, weight(keys, values), record.stamps[start:stop], keys, values)
        self._insert(index, record, head if high == head.number else Cursor(high, record.offset + record.size, stamp))

    def span(self, after: int, room: int, count: int, until: int) -> Span | Cursor | None:
        """The events from `after + 1` on, within the limits of `Batch.stop_for`.

        Returns `None` if the first is not cached. If it is later than `until`, returns a cursor with its exact stamp.
        """
        batches, index = self._batches, bisect_right(self._afters, after) - 1
        if index < 0 or after >= batches[index].end.number:
            return None
        batch = batches[index]
        parts, start, enough = [], after - batch.after, room // 4
        while (stop := batch.stop_for(start, room, count, until)) > start:
            parts.append((batch, start, stop))
            self._budget.touch(batch)
            room -= batch.offset(stop) - batch.offset(start)
            count -= stop - start
            index += 1
            full = stop < batch.count or room <= enough or not count
            if full or self._afters[index : index + 1] != [batch.end.number]:  # the next events are not cached
                break
            batch, start = batches[index], 0
        return Span(parts) if parts else batch.cursor_at(start)

    def drop_through(self, number: int) -> None:
        """Lets go of the batches that end at or before this event."""
        if self._batches:
            count = bisect_right(self._batches, number, key=lambda batch: batch.end.number)
            for batch in reversed(self._batches[:count]):
                batch.evict()

    def _insert(self, index: int, record: Record, end: Cursor) -> None:
        batch = Batch(record, end, self._budget, self._remove)
        self._batches.insert(index, batch)
        self._afters.insert(index, record.after)
        self._budget.charge(batch, record.size + BATCH_OVERHEAD_BYTES)

    def _remove(self, batch: Batch) -> None:
        index = bisect_right(self._afters, batch.after) - 1
        del self._batches[index], self._afters[index]
