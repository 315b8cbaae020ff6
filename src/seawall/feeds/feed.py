"""A feed: a cached log and its receivers. It chooses how each new record reaches those that wait at the head.

| Receivers at the head                   | Schedule                                                 |
|-----------------------------------------|----------------------------------------------------------|
| All of a few, and the record is small   | Inline delivery: encoded at once, and never cached       |
| Each that is alone on its connection    | A broadcast: one shared frame, written to each socket    |
| Any other                               | The general path: its link calls `Receiver.take`         |

An append costs nothing for a receiver that is behind.
"""

from collections.abc import Container, Iterator

from seawall.base.records import Record
from seawall.errors import Error
from seawall.feeds.batch import NEVER, Cursor
from seawall.feeds.broadcast import BROADCAST_RECEIVERS, Broadcast
from seawall.feeds.budget import QUANTUM_BYTES
from seawall.feeds.cached_log import CachedLog, Source
from seawall.feeds.faults import log_fault
from seawall.feeds.hub import Hub
from seawall.feeds.inline_delivery import FEW_RECEIVERS, deliver_inline
from seawall.feeds.latest import Latest
from seawall.feeds.reader import Reader
from seawall.feeds.turns import Turns

MAX_DEBT_BYTES = 2 * QUANTUM_BYTES
"""A pass offers each receiver one quantum. Publishers who get this far ahead wait, or healthy receivers would lag."""


class Feed(CachedLog):
    """One topic's messages or one map's changes, for all of a node's receivers."""

    __slots__ = ("_conflating", "_stuck", "_turns", "blockers", "debt", "idle", "latest", "receivers")

    def __init__(self, hub: Hub, source: Source, is_map: bool, start: Cursor, head: Cursor) -> None:
        super().__init__(hub, source, is_map, start, head)
        self.receivers: dict[Reader, None] = {}
        self.idle: dict[Reader, None] = {}
        """The receivers that have been sent everything, and wait at the head."""
        self.blockers: dict[Reader, None] = {}
        """The receivers whose policy is `block`."""
        self.latest: Latest | None = None
        """The newest event of each key, kept only while some receiver's policy is `conflate`."""
        self.debt = 0
        """The weight in bytes that was appended, and that the hub has not yet offered to the receivers that keep up."""
        self._conflating = self._stuck = 0
        self._turns: Turns | None = None  # only while snapshots are under way

    def add(self, receiver: Reader) -> None:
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

    def remove(self, receiver: Reader) -> None:
        del self.receivers[receiver]
        self.idle.pop(receiver, None)
        if receiver.policy.blocks:
            del self.blockers[receiver]
            self.release_writers()
        if receiver.policy.conflates:
            self._conflating -= 1
            if self.latest and not self._conflating:
                self.latest.clear()
                self.latest = None
        self.hub.active[self] = None

    def append(self, record: Record) -> None:
        """Takes the log's next record, and delivers it to the idle receivers or schedules them."""
        start = self.head
        start.stamp = record.stamps[0]
        self.head = Cursor(record.after + len(record.values), record.offset + record.size, record.stamps[-1])
        self.hub.active[self] = None
        if not self.receivers:
            return
        if self.latest:
            self.latest.add(record)
        if len(self.idle) == len(self.receivers) <= FEW_RECEIVERS and deliver_inline(self, self.receivers, record):
            return
        self._cache.append(record, self.head)
        self.debt += record.size
        self.hub.owed[self] = None
        if self.debt >= MAX_DEBT_BYTES:
            self.hub.gated.add(self)
        self.hub.start()
        idle, self.idle = self.idle, {}
        alone = [receiver for receiver in idle if receiver.link.raw_send]
        for receiver in idle if len(alone) < len(idle) else ():
            if not receiver.link.raw_send:
                receiver.link.wake(receiver, True)
        for first in range(0, len(alone), BROADCAST_RECEIVERS):
            self.hub.live.append(Broadcast(self, start, alone[first : first + BROADCAST_RECEIVERS], self.rest))

    def rest(self, receivers: list[Reader]) -> None:
        """Marks `receivers` as idle.

        Once all but the stuck ones are, the cache is emptied, so that its memory is reused while the CPU has it cached.
        """
        idle = self.idle
        for receiver in receivers:
            idle[receiver] = None
        if len(idle) + self._stuck >= len(self.receivers):
            self._cache.drop_through(self.head.number)

    def room(self, stretched: Container[Reader] = ()) -> int:
        """How many more events publishers may add now, given the feed's debt and its `block` receivers.

        The receivers in `stretched` are themselves waiting for this write, and get a higher limit: see `Spool.room`.
        """
        if self.debt >= MAX_DEBT_BYTES:
            return 0
        return min((each.room(each in stretched) for each in self.blockers), default=NEVER)

    def release_writers(self) -> None:
        """Tells the node that waiting publishers may have room now, unless the feed's debt still holds them."""
        if self.debt < MAX_DEBT_BYTES:
            if not self.blockers:
                self.hub.gated.discard(self)
            self.hub.observer.room_freed(self)

    def end_pass(self) -> None:
        """Reduces the debt by what the pass has offered to each receiver, or clears it if no live work is left."""
        self.debt = max(0, self.debt - QUANTUM_BYTES * 3 // 4) if self.hub.live else 0
        if self.debt:
            self.hub.owed[self] = None
        if self in self.hub.gated:
            self.release_writers()

    def turns(self) -> Turns:
        """The queue in which this map's watchers wait for their snapshots."""
        if not self._turns:
            self._turns = Turns(self)
            self.hub.ticking[self] = None
        return self._turns

    def tick(self) -> None:
        assert self._turns
        self._turns.tick()
        if self._turns.idle:
            self._turns = None
            del self.hub.ticking[self]

    def check(self) -> Iterator[None]:
        """Checks each receiver that is not at rest. Once all are, the feed is not checked again until it changes."""
        for receiver in list(self.receivers):
            if not receiver.at_rest():
                self.hub.active[self] = None
                try:
                    receiver.check(self.hub.now())
                except Exception:
                    receiver.fail()
            yield
        try:
            self._tidy(self.hub.now())
        except Exception:
            log_fault("tidying a feed")
        yield

    def _tidy(self, now: int) -> None:
        """Releases the events that no receiver needs, in memory and at the source.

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
