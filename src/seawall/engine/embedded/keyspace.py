"""One database's entries in memory, with an undo log for changes that could not be committed.

Each entry has a slot, its index in a few parallel columns. The slot is also its row in SQLite and its place in a scan.
A deleted entry keeps its slot, with no value, until the transaction is settled, so undoing it moves nothing.
"""

from array import array
from collections import OrderedDict
from collections.abc import Sequence

from seawall.base.names import map_of
from seawall.engine.embedded.deadlines import Deadlines
from seawall.engine.embedded.members import Members
from seawall.engine.room import is_evictable

ENTRY_OVERHEAD_BYTES = 200
MAP_OVERHEAD_BYTES = 170

Row = tuple[bytes, bytes | None, int, int]
"""Key, value, version, and the deadline in milliseconds or 0."""


class Keyspace:
    """The entries of one database. A transaction's `put` calls end with either `settle` or `undo`."""

    def __init__(self) -> None:
        self.slots: dict[bytes, int] = {}
        self.keys: list[bytes] = []
        self.values: list[bytes | None] = [None]
        """One longer than the other columns, so that slot -1 can stand for any absent key."""
        self.versions: array[int] = array("q")
        self.deadlines: array[int] = array("q")
        self.members = Members()
        self.expiring = Deadlines()
        self.before: dict[int, tuple[bytes | None, int, int]] = {}
        """The value, version and deadline that each slot had before this transaction changed it."""
        self.evictable: OrderedDict[int, int] = OrderedDict()
        """The slots of evictable entries and the stamp of each one's last use, the least recently used first."""
        self.evictable_size = 0
        self._places: array[int] = array("i")
        self._free: array[int] = array("i")
        self._bytes = 0

    @property
    def size(self) -> int:
        return self._bytes + ENTRY_OVERHEAD_BYTES * len(self.slots) + MAP_OVERHEAD_BYTES * len(self.members)

    def find(self, key: bytes, now: int) -> int | None:
        """The key's slot, unless it is absent or expired."""
        slot = self.slots.get(key)
        if slot is None or self.values[slot] is None or 0 < self.deadlines[slot] <= now:
            return None
        return slot

    def put(self, key: bytes, value: bytes | None, version: int, deadline: int) -> None:
        slot = self.slots.get(key)
        if slot is None:
            slot = self._free.pop() if self._free else self._grow()
            self._occupy(slot, key)
        old = self.values[slot]
        if slot not in self.before:
            self.before[slot] = (old, self.versions[slot], self.deadlines[slot])
        self._bytes += len(value or b"") - len(old or b"")
        self.values[slot] = value
        self.versions[slot] = version
        self.deadlines[slot] = deadline
        if deadline:
            self.expiring.add(slot, deadline)

    def touch(self, slot: int, stamp: int) -> None:
        """Notes the use of an evictable entry."""
        self.evictable[slot] = stamp
        self.evictable.move_to_end(slot)

    def entry_size(self, slot: int) -> int:
        return ENTRY_OVERHEAD_BYTES + len(self.keys[slot]) + len(self.values[slot] or b"")

    def row(self, slot: int) -> Row:
        return self.keys[slot], self.values[slot], self.versions[slot], self.deadlines[slot]

    def count(self, name: bytes | None) -> int:
        deleted = [self.keys[slot] for slot in self.before if self.values[slot] is None]
        if name is None:
            return len(self.slots) - len(deleted)
        return self.members.count(name) - sum(map_of(key) == name for key in deleted)

    def page(self, name: bytes | None, cursor: int, count: int) -> tuple[Sequence[int], bool]:
        """The slots at `count` places of a map or of the database, and whether more follow. Some may be empty."""
        if name is None:
            return range(len(self.keys))[cursor : cursor + count], cursor + count < len(self.keys)
        return self.members.page(name, cursor, count)

    def undo(self) -> None:
        for slot, old in list(self.before.items()):
            self.put(self.keys[slot], *old)
        self.settle()

    def settle(self) -> None:
        """Ends the transaction, and frees the slots that it left with no value."""
        values = self.values
        if self.evictable:
            self._settle_evictable()
        for slot in self.before:
            if values[slot] is None:
                key, self.keys[slot] = self.keys[slot], b""
                del self.slots[key]
                self.members.remove(map_of(key), self._places[slot])
                self._bytes -= len(key)
                self._free.append(slot)
        self.before.clear()

    def _settle_evictable(self) -> None:
        for slot in filter(self.evictable.__contains__, self.before):
            old, version, _ = self.before[slot]
            if old is not None:
                self.evictable_size -= ENTRY_OVERHEAD_BYTES + len(self.keys[slot]) + len(old)
            if self.values[slot] is None:
                del self.evictable[slot]
                continue
            self.evictable_size += self.entry_size(slot)
            if self.versions[slot] != version:
                self.touch(slot, self.versions[slot])

    def restore(self, slot: int, row: Row) -> None:
        """Fills a slot from the data file. Nothing can be looked up until `index` is called."""
        while len(self.keys) <= slot:
            self._grow()
        self.keys[slot], self.values[slot], self.versions[slot], self.deadlines[slot] = row

    def index(self) -> None:
        """Builds the look-up tables, once `restore` has filled the slots."""
        for slot, value in enumerate(self.values[:-1]):
            if value is None:
                self.keys[slot] = b""
                self._free.append(slot)
                continue
            self._occupy(slot, self.keys[slot])
            self._bytes += len(value)
            if self.deadlines[slot]:
                self.expiring.add(slot, self.deadlines[slot])
        for slot in sorted(self.evictable, key=self.versions.__getitem__):  # only the times of writes survive a restart
            self.touch(slot, self.versions[slot])
            self.evictable_size += self.entry_size(slot)

    def _grow(self) -> int:
        self.keys.append(b"")
        self.values.append(None)
        self.versions.append(0)
        self.deadlines.append(0)
        self._places.append(0)
        return len(self.keys) - 1

    def _occupy(self, slot: int, key: bytes) -> None:
        self.slots[key] = slot
        self.keys[slot] = key
        self._places[slot] = self.members.add(map_of(key), slot)
        self._bytes += len(key)
        if is_evictable(key):
            self.evictable[slot] = 0
