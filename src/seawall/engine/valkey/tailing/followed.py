"""A log that this node follows. It has a tail in each partition that it spans: one for a topic, and all for a map.

A tail accepts an entry only if it is the very next, from the same log and era. Any other entry is only a hint that the
stream must be read.
"""

import asyncio
import secrets
from copy import copy
from functools import partial

from seawall.base.records import Record
from seawall.engine import contract as ops
from seawall.engine.valkey.partitions import Partition, log_name, partition_of
from seawall.engine.valkey.tailing import entries
from seawall.engine.valkey.tailing.entries import Entry, Report
from seawall.engine.valkey.tailing.ring import Ring, Rings


class Tail:
    """How far this node has read one log in one partition."""

    __slots__ = ("birth", "era", "followed", "number", "offset", "partition", "stamp", "waiters", "wanted")

    def __init__(self, followed: "Followed", partition: Partition) -> None:
        self.followed, self.partition = followed, partition
        self.birth = self.era = 0
        """Which log and era it is reading. `birth` is 0 until the tail has started."""
        self.number = self.offset = self.stamp = 0
        """The number, byte offset and stamp of the last event that it has taken."""
        self.wanted = 0
        """The number of the last event that is known to exist."""
        self.waiters: list[tuple[int, asyncio.Future[None]]] | None = None

    def start(self, birth: int, era: int, number: int, offset: int, stamp: int) -> None:
        self.birth, self.era, self.number, self.offset, self.stamp = birth, era, number, offset, stamp
        self.wake()

    def has(self, number: int) -> bool:
        """Whether there is no more to wait for: the tail has reached event `number`, or its log is closed."""
        return not self.followed.alive or (self.birth != 0 and self.number >= number)

    def reaches(self, number: int) -> asyncio.Future[None]:
        """Returns a future that completes once `has(number)` is true."""
        waiting = [waiter for waiter in self.waiters or () if not waiter[1].done()]  # some have timed out
        self.waiters = [*waiting, (number, asyncio.get_running_loop().create_future())]
        return self.waiters[-1][1]

    def wake(self) -> None:
        for number, future in self.waiters or ():
            if self.has(number) and not future.done():
                future.set_result(None)
        self.waiters = [waiter for waiter in self.waiters or () if not waiter[1].done()] or None


class Followed:
    """One followed log. It merges its tails' entries into records for the listener."""

    def __init__(self, log: ops.LogId, partitions: list[Partition], rings: Rings, listener: ops.Listener) -> None:
        self.log, self.name = log, log_name(log)
        self.home = partitions[partition_of(log[1])]
        """The partition that has the log's pub/sub channel."""
        is_topic = log[0] == ops.TOPICS
        self.tails = {each.index: Tail(self, each) for each in ([self.home] if is_topic else partitions)}
        self.ring = None if is_topic else Ring(rings, partial(listener.trimmed, log))
        self.alive = True
        self.by_name = False
        """Whether the node follows it by name. If not, a pattern matches it, or it is about to be followed."""
        self.openers = 0
        self.subscribed = self.registered = False
        """Whether the node is subscribed to its channel, and whether Valkey may list the node as a follower."""
        self.pin: int | None = None
        """Events after this number must be kept for a receiver. `stored_pin` is the last pin sent to Valkey."""
        self.stored_pin: int | None = None
        self._start = self._start_offset = self._stamp = 0
        self._epoch = b"" if is_topic else secrets.token_hex(8).encode()
        self._listener = listener
        self._draft: Record | None = None

    @property
    def tail(self) -> Tail:
        """A topic's only tail."""
        return self.tails[self.home.index]

    @property
    def epoch(self) -> bytes:
        return self._epoch or entries.epoch_of(self.tail.birth, self.tail.era)

    def extent(self) -> ops.Extent:
        if ring := self.ring:
            return ops.Extent(self.epoch, ring.start, ring.start_offset, ring.head, ring.head_offset)
        return ops.Extent(self.epoch, self._start, self._start_offset, self.tail.number, self.tail.offset)

    def take(self, tail: Tail, entry: Entry, now: int) -> None:
        """Adds the tail's next entry to the record that `flush` will give to the listener."""
        self._stamp = max(self._stamp, min(now, entry.stamp - tail.partition.skew))
        self._draft = self._draft or Record(entry.after, entry.offset, 0, [], [], [])
        entries.extend(self._draft, entry, self._stamp)
        tail.number, tail.offset, tail.stamp = entry.after + entry.count, entry.offset + entry.size, entry.stamp
        tail.partition.least_version.saw((tail.era, entry.stamp))
        if tail.waiters:
            tail.wake()

    def flush(self) -> None:
        record, self._draft = self._draft, None
        if record and self.alive:
            if self.ring:
                self.ring.append(record)
            self._listener.appended(self.log, self.epoch, record)

    def note_start(self, report: Report) -> None:
        """Tells the listener if the report shows that a topic's log has been trimmed."""
        if not self.ring and self._start < report.start <= self.tail.number:
            self._start, self._start_offset = report.start, report.start_offset
            self._listener.trimmed(self.log, report.start, report.start_offset)

    def close(self) -> None:
        self.alive = False
        if self.ring:
            self.ring.close()
        closed = copy(self)  # tails still being read refer to this copy, which breaks the reference cycle
        closed.tails = {}
        for tail in self.tails.values():
            tail.followed = closed
            tail.wake()
