"""A feed's events by number: from the cache if they are there, and otherwise read from the source into the cache."""

from bisect import bisect_right
from collections.abc import Callable
from typing import Final, Protocol

from seawall.base.records import EVENT_OVERHEAD_BYTES, Gap, Page, Record, weight
from seawall.errors import Error, Unavailable
from seawall.feeds.batch import BATCH_OVERHEAD_BYTES, NEVER, Batch, Cursor, Span
from seawall.feeds.budget import QUANTUM_BYTES, Budget
from seawall.feeds.faults import FAILED, log_fault
from seawall.feeds.hub import Hub, Task
from seawall.feeds.link import Producer

_QUANTUM_EVENTS: Final = QUANTUM_BYTES // EVENT_OVERHEAD_BYTES  # the most that a quantum can hold


class Cache:
    """A feed's batches, sorted by event number so that the one after any cursor is found by bisection.

    They never overlap, and there are holes wherever the budget made room.
    """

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


class Source(Protocol):
    """A log that can be read from any position. Callbacks may come at once or later. See the engine's contract."""

    def read(self, after: int, size: int, done: Callable[[Record | Gap | Error], None]) -> None: ...

    def snapshot(self, cursor: int, count: int, done: Callable[[Page | Error], None]) -> None: ...

    def pin(self, after: int) -> None:
        """Asks the source to keep the events after this number."""


class CachedLog(Task):
    """The half of a `Feed` that holds its events. It knows nothing of policies, or of who is subscribed."""

    __slots__ = ("_cache", "_gap", "_pinned", "_reading", "head", "hub", "is_map", "source", "start")

    def __init__(self, hub: Hub, source: Source, is_map: bool, start: Cursor, head: Cursor) -> None:
        self.hub, self.source, self.is_map = hub, source, is_map
        self.start, self.head = start, head
        """The source holds the events after `start`, up to `head`."""
        self._cache = Cache(hub.budget)
        self._reading: dict[int, list[Producer]] = {}  # who waits for each read, by the event that it starts after
        self._gap: tuple[int, Gap | Error] | None = None  # where the last failed read began, and why it failed
        self._pin(head.number)

    def trimmed(self, start: int, offset: int) -> None:
        """Notes that the source has dropped the events up to number `start`."""
        self.start = Cursor(start, offset, self.start.stamp)
        self.hub.active[self] = None

    def span(self, receiver: Producer, room: int, count: int, until: int) -> Span | Cursor | Gap | Error | None:
        """The events after the receiver's cursor, within the limits of `Batch.stop_for`.

        | Result   | Meaning                                                                  |
        |----------|--------------------------------------------------------------------------|
        | `Span`   | The events                                                               |
        | `Cursor` | The next event is later than `until`. This cursor has its exact stamp    |
        | `Gap`    | The source no longer has the next events                                 |
        | `Error`  | The read failed                                                          |
        | `None`   | The source is being read, and the receiver will be woken                 |
        """
        after = receiver.cursor.number
        if room == QUANTUM_BYTES and until == NEVER and (count >= _QUANTUM_EVENTS or count >= self.head.number - after):
            shared = self.shared_span(after)
            if shared and shared.count <= count:
                return shared
        span = self._cache.span(after, room, count, until)
        if span is None:
            if not (self._gap and self._gap[0] == after) and not self._read(after, receiver):
                return None
            if self._gap and self._gap[0] == after:
                return self._gap[1]
            span = self._cache.span(after, room, count, until)
        return span

    def shared_span(self, after: int) -> Span | None:
        """A quantum of the cached events after number `after`, if any. All callers in a slice get the same object."""
        span = self.hub.spans.get((self, after))
        if span is None and isinstance(found := self._cache.span(after, QUANTUM_BYTES, NEVER, NEVER), Span):
            span = self.hub.spans[self, after] = found
        return span

    def _read(self, after: int, receiver: Producer) -> bool:
        """Starts or joins a read. Returns whether the source answered at once; if not, `receiver` is woken later."""
        if after not in self._reading:
            self._reading[after] = []
            self.source.read(after, QUANTUM_BYTES, lambda result: self._was_read(after, result))
        if after in self._reading:
            self._reading[after].append(receiver)
        return after not in self._reading

    def _was_read(self, after: int, result: Record | Gap | Error) -> None:
        if isinstance(result, Record):
            try:
                self._cache.fill(result, after, self.head)
            except Exception:
                log_fault("reading a feed's log")
                self._gap = after, Unavailable(FAILED)
        else:
            self._gap = after, result
        self.hub.active[self] = None
        for receiver in self._reading.pop(after):
            receiver.wake()

    def _pin(self, after: int) -> None:
        self._pinned = after
        self.source.pin(after)
