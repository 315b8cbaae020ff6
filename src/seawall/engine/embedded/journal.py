"""How maps reach the data file, and come back from it.

A transaction's changes are one row of the journal, which is far cheaper than a row for each. In the background they are
checkpointed into the table of entries, and the journal rows that this covers are dropped. A change gives a slot's whole
new state, so replaying any tail of the journal over the table gives the same maps, however far a map checkpoint had
come.
"""

from array import array
from zlib import crc32

import msgspec
from msgspec import Struct

from seawall.engine.clock import Clock
from seawall.engine.embedded.maps import Maps, StoredMaps, entries
from seawall.engine.embedded.maps.keyspace import Keyspace
from seawall.engine.embedded.receipts import Latest, Receipt, Receipts
from seawall.engine.embedded.store import Store

MAP_CHECKPOINT_AT_BYTES = 64 * 1024 * 1024
MAP_CHECKPOINT_AFTER_US = 60_000_000
MAP_CHECKPOINT_AFTER_WHEN_FULL_US = 1_000_000
STEP_ROWS = 500
STEP_BYTES = 1024 * 1024
_SLOT_BITS = 32

Row = tuple[bytes, bytes | None, int, int]


class _Changes(Struct, array_like=True):
    db: int
    cleared: bool
    slots: list[int]
    rows: list[Row]


class _Transaction(Struct, array_like=True):
    stamp: int
    changes: list[_Changes]
    receipts: list[Receipt]
    latest: Latest = {}  # format 1 is valid without it


_encode = msgspec.msgpack.Encoder().encode


class Journal:
    """Writes each transaction's changes to the maps, checkpoints them, and replays them at start."""

    def __init__(self, store: Store, clock: Clock, maps: Maps, receipts: Receipts) -> None:
        self._store, self._clock, self._maps, self._receipts = store, clock, maps, receipts
        self._dirty = [bytearray() for _ in maps.spaces]  # by slot, 1 where the table is out of date
        self._bytes = 0  # written since the last map checkpoint began
        self._began = clock.now()
        self._covers = 0  # the map checkpoint in progress covers the journal rows below this one
        self._db = self._slot = 0  # how far it has come
        self._owed_rows = self._owed_bytes = 0  # written since its last step

    def write(self) -> int:
        """Adds the open transaction's changes, if it has any. Returns their size in bytes."""
        before = self._bytes
        changes = []
        for db in self._maps.changed:
            space = self._maps.spaces[db]
            slots = list(space.changed)
            changes.append(_Changes(db, db in self._maps.cleared, slots, [_row(space, slot) for slot in slots]))
            self._mark(changes[-1], space.slot_count)
        if (receipts := self._receipts.encode_new()) or changes:
            self._insert(changes, *_receipts(receipts))
        return self._bytes - before

    def _mark(self, changes: _Changes, slot_count: int) -> None:
        dirty = self._dirty[changes.db]
        if changes.cleared:
            dirty[:] = b"\1" * len(dirty)
        if len(dirty) < slot_count:
            dirty += bytes(slot_count - len(dirty))
        for slot in changes.slots:
            dirty[slot] = 1
        self._owed_rows += len(changes.slots)

    def _insert(self, changes: list[_Changes], receipts: list[Receipt], latest: Latest) -> int:
        body = _encode(_Transaction(self._clock.stamp, changes, receipts, latest))
        self._bytes += len(body)
        self._owed_bytes += len(body)
        return self._store.db.execute("INSERT INTO journal VALUES (NULL, ?, ?)", (crc32(body), body)).lastrowid or 0

    def checkpoint_maps(self) -> bool:
        """Does a step of a map checkpoint, if one is due. Returns whether there is more to do.

        A step covers twice what was written since the last step, so the checkpoint outruns the writers.
        """
        rows, size = STEP_ROWS + 2 * self._owed_rows, STEP_BYTES + 2 * self._owed_bytes
        self._owed_rows = self._owed_bytes = 0
        disk = self._store.disk
        if not self._covers:
            now, wait = self._clock.now(), MAP_CHECKPOINT_AFTER_WHEN_FULL_US if disk.full else MAP_CHECKPOINT_AFTER_US
            if self._bytes < disk.share(MAP_CHECKPOINT_AT_BYTES) and not (self._bytes and now - self._began > wait):
                return False
            self._covers = self._insert([], *_receipts(self._receipts.encode_all()))
            self._began = now
            self._bytes = self._db = self._slot = 0
        elif self._db < len(self._dirty):
            return self._checkpoint_entries(rows, disk.share(size))
        else:
            self._drop_rows(rows, size)
        return bool(self._covers)

    def _checkpoint_entries(self, max_rows: int, room: int) -> bool:
        """Copies some changed entries into the table. Returns false if it must wait for disk space.

        On a full disk, half of the reserve is kept for deletes and expiry.
        """
        space, dirty, slot = self._maps.spaces[self._db], self._dirty[self._db], self._slot - 1
        slots, stored, deleted = array("i"), [], []
        while len(slots) < max_rows and room > 0 and (slot := dirty.find(1, slot + 1)) >= 0:
            slots.append(slot)
            row_id = self._db << _SLOT_BITS | slot
            if slot < space.slot_count and space.entries[slot]:
                body = _encode(_row(space, slot))
                stored.append((row_id, _crc(row_id, body), body))
                room -= len(body)
            else:
                deleted.append((row_id,))
        disk = self._store.disk
        if stored and disk.full and disk.free + self._store.reusable_bytes() < disk.reserve // 2:
            return False
        if slots:
            with self._store.transaction() as db:
                db.executemany("INSERT OR REPLACE INTO entries VALUES (?, ?, ?)", stored)
                db.executemany("DELETE FROM entries WHERE id = ?", deleted)
        for written in slots:
            dirty[written] = 0
        self._db, self._slot = (self._db + 1, 0) if slot < 0 else (self._db, slot + 1)
        return True

    def _drop_rows(self, max_rows: int, room: int) -> None:
        db, last = self._store.db, 0
        query = "SELECT id, length(body) FROM journal WHERE id < ? ORDER BY id LIMIT ?"
        for row_id, size in db.execute(query, (self._covers, max_rows)).fetchall():
            last, room = row_id, room - size
            if room <= 0:
                break
        if last:
            db.execute("DELETE FROM journal WHERE id <= ?", (last,))
        else:
            self._covers = 0

    def load(self) -> None:
        spaces, stored = self._maps.spaces, StoredMaps(self._maps, self._receipts)
        decode_row = msgspec.msgpack.Decoder(Row).decode
        for row_id, crc, body in self._store.db.execute("SELECT id, crc, body FROM entries"):
            row = decode_row(self._checked(crc, body, row_id))
            stored.restore(row_id >> _SLOT_BITS, row_id % (1 << _SLOT_BITS), *row)
        self._dirty = [bytearray(space.slot_count) for space in spaces]

        decode = msgspec.msgpack.Decoder(_Transaction).decode
        for crc, body in self._store.db.execute("SELECT crc, body FROM journal ORDER BY id"):
            transaction = decode(self._checked(crc, body))
            self._bytes += len(body)
            self._clock.saw(transaction.stamp)
            # If the wall clock was set back, the node's is about to jump to the last stamp.
            self._receipts.restore(transaction.receipts, transaction.latest, max(self._began, transaction.stamp))
            for changes in transaction.changes:
                if changes.cleared:
                    stored.restore_clear(changes.db)
                for slot, row in zip(changes.slots, changes.rows, strict=True):
                    stored.restore(changes.db, slot, *row)
                self._mark(changes, spaces[changes.db].slot_count)

        stored.finish_loading()

    def _checked(self, crc: int, body: object, row_id: int = 0) -> bytes:
        if not isinstance(body, bytes) or _crc(row_id, body) != crc:
            raise self._store.damaged("an entry fails its checksum")
        return body


def _row(space: Keyspace, slot: int) -> Row:
    entry = space.entries[slot]
    value = space.value(slot) if entries.is_live(entry, 0) else None
    return entries.key_of(entry), value, entries.version_of(entry), entries.deadline_of(entry)


def _receipts(encoded: bytes) -> tuple[list[Receipt], Latest]:
    *columns, latest = msgspec.msgpack.decode(encoded) if encoded else ({},)
    return list(zip(*columns, strict=True)), latest


def _crc(row_id: int, body: bytes) -> int:
    """The checksum of a row. It covers the id too, which holds an entry's database and slot."""
    return crc32(body, row_id % 0xFFFFFFFF)
