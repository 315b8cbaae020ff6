"""A feed's events by number: from the cache if they are there, and otherwise read from the source into the cache."""

from collections.abc import Callable
from typing import Final, Protocol

from seawall.base.records import EVENT_OVERHEAD_BYTES, Gap, Page, Record
from seawall.errors import Error, Unavailable
from seawall.feeds.batch import NEVER, Cursor, Span
from seawall.feeds.budget import QUANTUM_BYTES
from seawall.feeds.cache import Cache
from seawall.feeds.faults import FAILED, log_fault
from seawall.feeds.hub import Hub, Task
from seawall.feeds.link import Producer

_QUANTUM_EVENTS: Final = QUANTUM_BYTES // EVENT_OVERHEAD_BYTES  # the most that a quantum can hold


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
