"""A followed map's changes from all partitions, in the order in which this node heard them.

That order exists only on this node, so the changes are held in memory. Each map keeps a little history and what its
lagging watchers have pinned, and all maps share one cap.
"""

from bisect import bisect_right
from collections.abc import Callable
from operator import attrgetter

from seawall.base.limits import MIB
from seawall.base.records import Gap, Record
from seawall.engine.contract import Place

HISTORY_BYTES = MIB // 4
RECORD_OVERHEAD_BYTES = 400
NOT_HELD = "the node no longer holds them"

_after = attrgetter("after")


class Rings:
    """All of the node's rings, with their total size and its cap, in bytes."""

    def __init__(self, cap: int) -> None:
        self.cap = cap
        self.size = 0
        self.holding: set[Ring] = set()

    def enforce_cap(self) -> None:
        """Trims the largest rings if they are over the cap.

        Each keeps its newest record, which live watchers may need.
        """
        if self.size > self.cap:
            for ring in sorted(self.holding, key=attrgetter("size"), reverse=True):
                ring.trim(ring.size // 2, ring.head - 1)
                if self.size < self.cap * 3 // 4:
                    break


class Ring:
    """One map's records, numbered by this node. It holds the events after `start`, up to `head`."""

    __slots__ = ("_on_trim", "_records", "_rings", "head", "head_offset", "size", "start", "start_offset")

    def __init__(self, rings: Rings, on_trim: Callable[[int, int], None]) -> None:
        self.start = self.start_offset = self.head = self.head_offset = self.size = 0
        self._rings, self._on_trim = rings, on_trim
        self._records: list[Record] = []

    def append(self, record: Record) -> None:
        record.after, record.offset = self.head, self.head_offset
        self.head += len(record.values)
        self.head_offset += record.size
        self._records.append(record)
        self._rings.holding.add(self)
        self._resize(record.size + RECORD_OVERHEAD_BYTES)

    def read(self, after: int, size: int) -> Record | Gap:
        """Returns about `size` bytes from the record that holds the event after `after`, or a `Gap` if that is gone."""
        if after < self.start:
            return Gap(self.start, self.start_offset, NOT_HELD)
        index = bisect_right(self._records, after, key=_after) - 1
        whole = Record(self._records[index].after, self._records[index].offset, 0, [], [], [])
        while index < len(self._records) and whole.size < size:
            record = self._records[index]
            whole.size += record.size
            whole.stamps += record.stamps
            whole.keys += record.keys
            whole.values += record.values
            index += 1
        return whole

    def locate(self, number: int, now: int) -> Place | None:
        if not self.start <= number <= self.head:
            return None
        if number == self.head:
            return Place(self.head_offset, now)
        record = self._records[bisect_right(self._records, number, key=_after) - 1]
        return Place(record.offset, record.stamps[0])

    def trim(self, size: int, through: int) -> None:
        """Drops the oldest records until `size` bytes are left, but keeps every event after number `through`."""
        count = freed = 0
        for record in self._records:
            if self.size - freed <= size or record.after + len(record.values) > through:
                break
            count, freed = count + 1, freed + record.size + RECORD_OVERHEAD_BYTES
            self.start, self.start_offset = record.after + len(record.values), record.offset + record.size
        if count:
            del self._records[:count]
            self._resize(-freed)
            self._on_trim(self.start, self.start_offset)

    def close(self) -> None:
        """Frees the records now. The ring's owner and its tails refer to each other, so they wait for the collector."""
        self._records, self.start, self.start_offset = [], self.head, self.head_offset
        self._resize(-self.size)
        self._rings.holding.discard(self)

    def _resize(self, change: int) -> None:
        self.size += change
        self._rings.size += change
