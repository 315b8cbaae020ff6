"""The contract's operations on maps. Each checks all that it can refuse before it changes anything."""

import heapq
import re
from collections.abc import Iterator, Sequence
from itertools import repeat
from operator import itemgetter
from typing import Any, NamedTuple

from seawall.base.limits import DATABASES, MAX_KEY_BYTES, MAX_VALUE_BYTES
from seawall.base.names import map_of, prefix_of
from seawall.base.records import Page
from seawall.engine import contract as ops
from seawall.engine.clock import Clock
from seawall.engine.embedded import long_double
from seawall.engine.embedded.keyspace import ENTRY_OVERHEAD_BYTES, Keyspace
from seawall.engine.embedded.logs import Log, Logs
from seawall.engine.room import check_key_lengths
from seawall.errors import Invalid, Overloaded

_INTEGER = re.compile(rb"0|-?[1-9]\d{0,18}")
_INT64 = range(-(2**63), 2**63)
_PLACE_BITS = 32


class Evictable(NamedTuple):
    """An entry that may be evicted. These sort by the stamp of their last use."""

    used: int
    db: int
    key: bytes
    size: int


class Maps:
    """Every database's entries. It runs the operations on them, and logs the changes of followed maps."""

    def __init__(self, clock: Clock, logs: Logs) -> None:
        self.spaces = [Keyspace() for _ in range(ops.LEASES + DATABASES)]
        self.changed: set[int] = set()
        """The databases that this transaction has written to."""
        self.cleared: dict[int, Keyspace] = {}
        """The databases that this transaction has cleared, as they were before."""
        self.size = 0
        """The bytes of memory that entries took after the last transaction."""
        self.evictable_size = 0
        """The part of that which evictable entries take."""
        self._appended_bytes = 0  # what the open transaction's appends have copied
        self._clock = clock
        self._logs = logs
        self._sizes = [0] * len(self.spaces)
        self._evictable_sizes = [0] * len(self.spaces)

    @property
    def lease_size(self) -> int:
        """The memory that leases take, with those of the open transaction."""
        return sum(space.size for space in self.spaces[ops.LEASES :])

    @property
    def ordinary_size(self) -> int:
        """The memory that the entries of ordinary maps took as of the last transaction."""
        return sum(self._sizes[: ops.LEASES]) - self.evictable_size

    def get(self, op: ops.Get) -> list[bytes | None]:
        """Finds all the slots in one loop, and then all the values in another.

        A look-up is mostly cache misses, and the processor overlaps those only in a short loop.
        """
        space = self.spaces[op.db]
        if len(op.keys) == 1:
            slot = space.find(op.keys[0], self._now()) if space.expiring.heap else space.slots.get(op.keys[0])
            return [None if slot is None else space.values[slot]]
        slots = list(map(space.slots.get, op.keys, repeat(-1)))
        if space.expiring.heap and space.expiring.any_due(now := self._now()):
            slots = [-1 if slot < 0 or 0 < space.deadlines[slot] <= now else slot for slot in slots]
        return list(itemgetter(*slots)(space.values)) if slots else []

    def inspect(self, op: ops.Inspect) -> ops.Entry | None:
        space, now = self.spaces[op.db], self._now()
        slot = space.find(op.key, now)
        if slot is None:
            return None
        if op.with_value and slot in space.evictable:
            space.touch(slot, self._clock.now())
        _, value, version, deadline = space.row(slot)
        return ops.Entry((op.with_value and value) or b"", version, deadline - now if deadline else -1)

    def fetch(self, op: ops.Fetch) -> list[ops.Entry | None]:
        return [self.inspect(ops.Inspect(op.db, key)) for key in op.keys]

    def measure(self, op: ops.Measure) -> int | None:
        space = self.spaces[op.db]
        slot = space.find(op.key, self._now())
        return None if slot is None else len(space.values[slot] or b"")

    def count(self, op: ops.Count) -> int:
        return self.spaces[op.db].count(op.subject)

    def scan(self, op: ops.Scan[Any]) -> Page | ops.KeyPage:
        cursor, count, room = (op.cursor, op.count, ops.PAGE_BYTES) if op.count else (0, 1 << _PLACE_BITS, None)
        page = self._page(op.db, op.subject, cursor, count, self._clock.stamp, room, op.with_values)
        return page if op.with_values else ops.KeyPage(page.cursor, page.keys, list(map(len, page.values)))

    def snapshot(self, op: ops.Snapshot) -> Page:
        """The cursor's low bits are a place in the map. Its high bits are the stamp at which the snapshot was cut."""
        db, name = op.log
        cut, place = divmod(op.cursor, 1 << _PLACE_BITS) if op.cursor else (self._clock.stamp, 0)
        page = self._page(db, name, place, op.count, cut, ops.PAGE_BYTES)
        skip = len(prefix_of(name))
        return Page(page.cursor and cut << _PLACE_BITS | page.cursor, [key[skip:] for key in page.keys], page.values)

    def _page(
        self, db: int, name: bytes | None, cursor: int, count: int, newest: int, room: int | None, weigh: bool = True
    ) -> Page:
        """Reads entries with versions up to `newest`, until they fill `room` bytes. Values count only with `weigh`."""
        space, now = self.spaces[db], self._now()
        slots, more = space.page(name, cursor, count)
        page, size = Page(cursor + count if more else 0, [], []), 0
        for place, slot in enumerate(slots, cursor):
            if room and size >= room:
                page.cursor = place
                break
            if slot >= 0:
                key, value, version, deadline = space.row(slot)
                if value is not None and version <= newest and not 0 < deadline <= now:
                    page.keys.append(key)
                    page.values.append(value)
                    size += len(key) + (len(value) if weigh else 0)
        return page

    def set(self, op: ops.Set) -> int:
        db, keys, deadline = op.db, op.keys, op.ttl and self._now() + op.ttl
        if len(keys) > 1 or len(keys[0]) > MAX_KEY_BYTES or self._logs.followed_maps[db]:
            check_key_lengths(keys)
            return self._write(db, keys, op.values, deadline)
        self.changed.add(db)
        self._clock.stamp = version = self._clock.stamp + 1
        self.spaces[db].put(keys[0], op.values[0], version, deadline)
        return version

    def swap(self, op: ops.Swap) -> int:
        check_key_lengths(op.keys)
        space, now = self.spaces[op.db], self._now()
        slot = space.find(op.key, now)
        if not _as_expected(op, space, slot):
            return 0
        deadline = 0 if slot is None else space.deadlines[slot]
        if op.ttl != ops.KEEP_TTL:
            deadline = op.ttl and now + op.ttl
        return self._write(op.db, op.keys, op.values, deadline)

    def delete(self, op: ops.Delete) -> int:
        space, now = self.spaces[op.db], self._now()
        present = [key for key in dict.fromkeys(op.keys) if space.find(key, now) is not None]
        self._write(op.db, present, repeat(None), 0)
        return len(present)

    def increment(self, op: ops.Increment) -> int:
        value, deadline = self._current(op, b"0")
        if not _INTEGER.fullmatch(value) or int(value) not in _INT64:
            raise Invalid("value is not an integer or out of range")
        total = int(value) + op.amount
        if total not in _INT64:
            raise Invalid("increment or decrement would overflow")
        self._write(op.db, op.keys, [b"%d" % total], deadline)
        return total

    def increment_float(self, op: ops.IncrementFloat) -> bytes:
        value, deadline = self._current(op, b"0")
        total = long_double.add(value, op.values[0])
        self._write(op.db, op.keys, [total], deadline)
        return total

    def append(self, op: ops.Append) -> int:
        value, deadline = self._current(op, b"")
        if (size := len(value) + len(op.values[0])) > MAX_VALUE_BYTES:
            raise Invalid("string exceeds maximum allowed size (proto-max-bulk-len)")
        if self._appended_bytes > ops.APPEND_BUDGET_BYTES * (2 if size <= ops.SMALL_APPEND_BYTES else 1):
            raise Overloaded("too many appends to large values at once: nothing was done")
        self._appended_bytes += size
        self._write(op.db, op.keys, [value + op.values[0]], deadline)
        return size

    def _current(self, op: ops.Op, default: bytes) -> tuple[bytes, int]:
        """The value and deadline of the one key that an operation is about to rewrite."""
        check_key_lengths(op.keys)
        space = self.spaces[op.db]
        slot = space.find(op.keys[0], self._now())
        return (default, 0) if slot is None else (space.values[slot] or b"", space.deadlines[slot])

    def expire(self, op: ops.Expire) -> bool:
        space, now = self.spaces[op.db], self._now()
        slot = space.find(op.key, now)
        if slot is None:
            return False
        _, value, version, old = space.row(slot)
        new = 0 if op.ttl is None else now + op.ttl
        holds = {"NX": not old, "XX": bool(old), "GT": bool(old) and new > old, "LT": not old or new < old}
        if not all(holds[condition] for condition in op.only) or (op.ttl is None and not old):
            return False
        if op.ttl is not None and op.ttl <= 0:
            self._write(op.db, op.keys, [None], 0)
        else:
            self.changed.add(op.db)
            space.put(op.key, value, version, new)
        return True

    def clear(self, op: ops.Clear) -> None:
        for db in op.databases:
            space = self.spaces[db]
            if not space.slots:
                continue
            for name in self._logs.followed_maps[db]:
                slots, _ = space.page(name, 0, 1 << _PLACE_BITS)
                keys = [space.keys[slot] for slot in slots if slot >= 0 and space.values[slot] is not None]
                self._write(db, keys, repeat(None), 0)
            self.changed.add(db)
            self.cleared.setdefault(db, space)
            self.spaces[db] = Keyspace()

    def would_grow(self, op: ops.Op) -> bool:
        """Whether a write to keys would take more memory. A conditional write that would not take effect does not."""
        if op.traits.room == "adds":
            return True
        space = self.spaces[op.db]
        if op.expect != ops.ANY and not _as_expected(op, space, space.find(op.keys[0], self._now())):
            return False
        return _growth(space, dict(zip(op.keys, op.values, strict=True))) > 0

    def least_recently_used(self) -> Iterator[Evictable]:
        """The evictable entries of all databases. Change nothing while you read this."""

        def entries(db: int, space: Keyspace) -> Iterator[Evictable]:
            for slot, used in space.evictable.items():
                yield Evictable(used, db, space.keys[slot], space.entry_size(slot))

        return heapq.merge(
            *(entries(db, space) for db, space in enumerate(self.spaces[: ops.LEASES]) if space.evictable)
        )

    def evict(self, keys_by_db: dict[int, list[bytes]]) -> None:
        for db, keys in keys_by_db.items():
            self._write(db, keys, repeat(None), 0)

    def misled(self) -> list[Log]:
        """The logs whose watchers still see an entry that has expired, because the sweep has not yet deleted it."""
        now, logs = self._now(), {}
        for space, followed in zip(self.spaces, self._logs.followed_maps, strict=True):
            for slot in space.expiring.due(now) if followed else ():
                log = followed.get(map_of(space.keys[slot]))
                if log and log.id // 1000 <= space.deadlines[slot] <= now:
                    logs[log.key] = log
        return list(logs.values())

    def swept_until(self) -> int:
        """A stamp, before which every expiry in a database that has a followed map is in the logs."""
        spaces = zip(self.spaces, self._logs.followed_maps, strict=True)
        deadlines = [1000 * space.expiring.first for space, followed in spaces if followed and space.expiring.heap]
        return min([self._clock.now(), *deadlines])

    def any_expired(self) -> bool:
        now = self._now()
        return any(space.expiring.any_due(now) for space in self.spaces)

    def sweep(self, limit: int) -> None:
        """Deletes up to `limit` expired entries of each database, as a client would."""
        now = self._now()
        for db, space in enumerate(self.spaces):
            slots = [slot for slot in space.expiring.take_due(now, limit) if space.deadlines[slot]]
            self._write(db, [space.keys[slot] for slot in slots if space.deadlines[slot] <= now], repeat(None), 0)
            for slot in slots:
                if space.deadlines[slot]:
                    space.expiring.add(slot, space.deadlines[slot])

    def _write(
        self, db: int, keys: Sequence[bytes], values: Sequence[bytes | None] | Iterator[None], deadline: int
    ) -> int:
        if not keys:
            return 0
        self.changed.add(db)
        put, followed, version = self.spaces[db].put, self._logs.followed_maps[db], self._clock.stamp
        for key, value in zip(keys, values):  # noqa: B905  (a keyword makes zip several times slower)
            version += 1
            put(key, value, version, deadline)
            if followed and (log := followed.get(name := map_of(key))):
                self._logs.add(log, version, [key[len(name) + 1 :] if name else key], [value])
        self._clock.stamp = version
        return version

    def settle(self) -> None:
        """Makes the transaction's changes final, and brings the sizes up to date."""
        for db in self.changed:
            space = self.spaces[db]
            space.settle()
            self.size += space.size - self._sizes[db]
            self._sizes[db] = space.size
            if space.evictable_size != self._evictable_sizes[db] and db < ops.LEASES:
                self.evictable_size += space.evictable_size - self._evictable_sizes[db]
                self._evictable_sizes[db] = space.evictable_size
        self.changed.clear()
        self.cleared.clear()
        self._appended_bytes = 0

    def undo(self) -> None:
        for db in self.changed:
            self.spaces[db] = self.cleared.get(db, self.spaces[db])
            self.spaces[db].undo()
        self.settle()

    def _now(self) -> int:
        return self._clock.now() // 1000


def _as_expected(op: ops.Op, space: Keyspace, slot: int | None) -> bool:
    return op.expect in ((ops.ANY, ops.ABSENT) if slot is None else (ops.ANY, ops.PRESENT, space.versions[slot]))


def _growth(space: Keyspace, entries: dict[bytes, bytes]) -> int:
    growth = sum(map(len, entries.values()))
    for key in entries:
        slot = space.slots.get(key)
        growth += ENTRY_OVERHEAD_BYTES + len(key) if slot is None else -len(space.values[slot] or b"")
    return growth
