"""A feed: a cache of encoded batches over a source, and the receivers that read from it.

An append costs nothing for a receiver that is behind. Only those waiting at the head are woken.
"""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import TYPE_CHECKING, Protocol

from seawall.base.records import EVENT_OVERHEAD_BYTES, Gap, Page, Record
from seawall.errors import Error, Unavailable
from seawall.feeds.batch import Cursor, Span
from seawall.feeds.broadcast import BROADCAST_RECEIVERS, Broadcast
from seawall.feeds.budget import QUANTUM_BYTES
from seawall.feeds.cache import Cache
from seawall.feeds.faults import FAILED, log_fault
from seawall.feeds.inline_delivery import FEW_RECEIVERS, hand_over
from seawall.feeds.latest import Latest

if TYPE_CHECKING:
    from seawall.feeds.hub import Hub
    from seawall.feeds.receiver import Receiver

NEVER = 1 << 62


class Source(Protocol):
    """A log that can be read from any position. Callbacks may come at once or later. See the engine's contract."""

    def read(self, after: int, size: int, done: Callable[[Record | Gap | Error], None]) -> None: ...

    def snapshot(self, cursor: int, count: int, done: Callable[[Page | Error], None]) -> None: ...

    def pin(self, after: int) -> None: ...


class Feed:
    """One topic's messages or one map's changes, for all of a node's receivers."""

    __slots__ = (
        "_cache",
        "_conflating",
        "_gap",
        "_pinned",
        "_reading",
        "_stuck",
        "blockers",
        "debt",
        "head",
        "hub",
        "idle",
        "is_map",
        "latest",
        "receivers",
        "source",
        "start",
    )

    def __init__(self, hub: Hub, source: Source, is_map: bool, start: Cursor, head: Cursor) -> None:
        self.hub, self.source, self.is_map = hub, source, is_map
        self.start = start
        """The source holds the events after this."""
        self.head = head
        self.receivers: dict[Receiver, None] = {}
        self.idle: dict[Receiver, None] = {}
        """Those that have had everything."""
        self.blockers: dict[Receiver, None] = {}
        self.latest: Latest | None = None
        self.debt = 0
        """The weight that the scheduler has yet to offer to the receivers that keep up."""
        self._cache = Cache(hub.budget)
        self._conflating = self._stuck = 0
        self._reading: dict[int, list[Receiver]] = {}
        self._gap: tuple[int, Gap | Error] | None = None  # the last read's failure, and where it began
        self._pin(head.number)

    def add(self, receiver: Receiver) -> None:
        self.receivers[receiver] = None
        if receiver.policy.blocks:
            self.blockers[receiver] = None
            self.hub.gated.add(self)
        if receiver.policy.conflates:
            self._conflating += 1
            self.latest = self.latest or Latest(self.hub.budget, self.head.number)
        self.hub.active[self] = None
        if receiver.cursor.number < self._pinned:
            self._pin(receiver.cursor.number)

    def remove(self, receiver: Receiver) -> None:
        del self.receivers[receiver]
        self.idle.pop(receiver, None)
        if receiver.policy.blocks:
            del self.blockers[receiver]
            self.hub.release_writers(self)
        if receiver.policy.conflates:
            self._conflating -= 1
            if self.latest and not self._conflating:
                self.latest.clear()
                self.latest = None
        self.hub.active[self] = None

    def append(self, record: Record) -> None:
        start = self.head
        start.stamp = record.stamps[0]
        self.head = Cursor(record.after + len(record.values), record.offset + record.size, record.stamps[-1])
        self.hub.active[self] = None
        if not self.receivers:
            return
        if self.latest:
            self.latest.add(record)
        if len(self.idle) == len(self.receivers) <= FEW_RECEIVERS and hand_over(self, record):
            return
        self._cache.append(record, self.head)
        self.hub.owe(self, record.size)
        idle, self.idle = self.idle, {}
        alone = [receiver for receiver in idle if receiver.link.raw_send]
        for receiver in idle if len(alone) < len(idle) else ():
            if not receiver.link.raw_send:
                receiver.link.wake(receiver, True)
        for first in range(0, len(alone), BROADCAST_RECEIVERS):
            self.hub.live.append(Broadcast(self, start, alone[first : first + BROADCAST_RECEIVERS]))

    def rest(self, receivers: list[Receiver]) -> None:
        """These have had everything. Once all but the stuck have, the cache's memory is best reused while warm."""
        idle = self.idle
        for receiver in receivers:
            idle[receiver] = None
        if len(idle) + self._stuck >= len(self.receivers):
            self._cache.drop_through(self.head.number)

    def trimmed(self, start: int, offset: int) -> None:
        self.start = Cursor(start, offset, self.start.stamp)
        self.hub.active[self] = None

    def room(self, stretched: Container[Receiver] = ()) -> int:
        """How many more events publishers may add now. The node's own backlog holds them, and so does `block`."""
        if self.debt >= 2 * QUANTUM_BYTES:
            return 0
        return min((each.policy.room(each, each in stretched) for each in self.blockers), default=NEVER)

    def span(self, receiver: Receiver, room: int, count: int, until: int) -> Span | Cursor | Gap | Error | None:
        """What comes after the receiver's cursor, as `Cache.span` gives it, or why it cannot be had.

        `None` means that it is being read, and the receiver will be woken.
        """
        after = receiver.cursor.number
        if (
            room == QUANTUM_BYTES
            and until == NEVER
            and count >= min(self.head.number - after, QUANTUM_BYTES // EVENT_OVERHEAD_BYTES)
        ):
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
        """A quantum of the cached events after this one: the same object for all who ask during a slice."""
        span = self.hub.spans.get((self, after))
        if span is None and isinstance(found := self._cache.span(after, QUANTUM_BYTES, NEVER, NEVER), Span):
            span = self.hub.spans[self, after] = found
        return span

    def _read(self, after: int, receiver: Receiver) -> bool:
        """Returns whether the source answered at once."""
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

    def tidy(self, now: int) -> None:
        """Lets go of what no receiver needs, in memory and at the source.

        A conflating receiver pins the log like any other, since the budget may clear the index at any time.
        """
        lowest = lowest_moving = lowest_conflating = self.head.number
        self._stuck = 0
        for receiver in self.receivers:
            number = receiver.cursor.number
            if number < self.head.number:
                lowest = min(lowest, number)
                if receiver.policy.conflates:
                    lowest_conflating = min(lowest_conflating, number)
                if receiver.is_stuck(now):
                    self._stuck += 1
                else:
                    lowest_moving = min(lowest_moving, number)
        self._cache.drop_through(lowest_moving)
        if self.latest:
            self.latest.drop_through(lowest_conflating)
        if self._gap and isinstance(self._gap[1], Error):
            self._gap = None  # it may not fail next time
        self._pin(lowest)

    def _pin(self, after: int) -> None:
        self._pinned = after
        self.source.pin(after)
