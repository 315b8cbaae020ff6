"""Turns a data folder of format 1 into one of format 2, as it is opened.

Format 1 had everything in `seawall.db`. All of it is checked first, so a damaged folder is left as it was found.

If the disk can hold a second copy of the data, a new data file is written, and takes the old one's place at the end.
Whatever stops that, the folder is still of format 1. Otherwise the file is changed in place. The first transaction
converts all but the topics' history, and each later one moves a segment's worth of that and frees its room. Until the
table `records` is gone, the next start goes on from there.
"""

import contextlib
import logging
import sqlite3
from collections.abc import Iterator
from itertools import count
from typing import Any
from zlib import crc32

import msgspec
from msgspec import Struct

from seawall.base.names import shown
from seawall.base.quantities import format_size
from seawall.engine import contract as ops
from seawall.engine.clock import Clock
from seawall.engine.embedded.checkpoints import paged_parts, stored_segment
from seawall.engine.embedded.cursors import Cursor, Cursors
from seawall.engine.embedded.data_file import (
    FORMAT,
    DataFile,
    Kind,
    Manifest,
    Page,
    Reached,
    draft_of,
    drafting,
    wal_of,
)
from seawall.engine.embedded.integrity import SyncFile, checksum
from seawall.engine.embedded.journal import Journal
from seawall.engine.embedded.log import NEVER, Log
from seawall.engine.embedded.logs import Logs
from seawall.engine.embedded.maps import Maps, StoredMaps
from seawall.engine.embedded.old_history import RECORD_INTACT, OldHistory
from seawall.engine.embedded.receipts import Receipts
from seawall.engine.embedded.segments.commit_log import CommitLog
from seawall.engine.embedded.segments.files import DiskFiles
from seawall.engine.embedded.segments.runs import BlockWriter
from seawall.engine.embedded.segments.segment import Segment, segment_name
from seawall.engine.embedded.store import Openings, Store
from seawall.engine.embedded.tuning import Tuning
from seawall.errors import Full, StorageError

logger = logging.getLogger("seawall.engine")

_FIRST_POSITION = 1 << 32
"""Where the commit log begins. The segments of the old history come before it, and are numbered from 0."""
_GENERATION = 1
_WRITE_BYTES = 256 * 1024
_SLOT_BITS = 32

_TABLES = "meta", "runs", "entries", "journal", "logs", "cursors"
_OPTIONAL_TABLE = "forgotten_cursors"
_ROW_CHECKSUMS = {
    "runs": "checksum(id, name)",
    "logs": "checksum(id, db, name, floor, offset, run)",
    "cursors": "checksum(log, name, number, claim, ttl, expires)",
}

_Row = tuple[bytes, bytes | None, int, int]  # key, value, version and deadline


class _Changes(Struct, array_like=True):
    db: int
    cleared: bool
    slots: list[int]
    rows: list[_Row]


class _Transaction(Struct, array_like=True):
    stamp: int
    changes: list[_Changes]
    receipts: list[tuple[bytes, int, int, Any]]
    latest: dict[tuple[bytes, int], int] = {}


def migrate(store: Store, tuning: Tuning) -> None:
    """Does nothing unless the folder is of format 1, or its migration was cut short."""
    data, files = store.data, store.files
    if data and isinstance(files, DiskFiles) and (store.format < FORMAT or "records" in data.tables()):
        data.db.create_function("checksum", -1, checksum, deterministic=True)
        _Migration(store, data, files, tuning).run()


class _Migration:
    """Reads format 1 into the parts that an engine has, and stores those as a checkpoint does."""

    def __init__(self, store: Store, data: DataFile, files: DiskFiles, tuning: Tuning) -> None:
        self._store, self._data, self._db, self._files = store, data, data.db, files
        self._segment_bytes = store.disk.share(4 * tuning.max_segment_bytes) // 4
        self._clock = clock = Clock()
        self._logs = logs = Logs(clock, b"", NEVER)
        self._receipts, self._openings = Receipts(), Openings()
        maps = StoredMaps(Maps(clock, logs), self._receipts)
        self._journal = Journal(clock, CommitLog(files), logs, maps, Cursors(clock, logs, NEVER), True)
        self._history, self._manifest = OldHistory(data), Manifest(_FIRST_POSITION, [], 0)

    def run(self) -> None:
        if self._store.format < FORMAT:
            self._read_format_1()
        else:
            self._read_own_pages()
        logger.info("converting %s to format %d, which earlier releases cannot open", self._files.folder, FORMAT)
        try:
            if self._store.format < FORMAT:
                self._convert()
            if "records" in self._data.tables():
                self._move_history()
        except (OSError, sqlite3.Error, Full) as error:
            self._remove_unlisted_segments()
            failure = error if isinstance(error, Full) else self._store.explain(error)
            begun = self._data.version() == FORMAT
            state = "The next start goes on from here" if begun else "It is still of format 1"
            raise type(failure)(
                f"{failure}. Nothing is lost, but the folder could not be converted. {state}"
            ) from error

    # Reading

    def _read_format_1(self) -> None:
        tables = self._data.tables()
        self._data.check_tables([*_TABLES, *tables.keys() & {_OPTIONAL_TABLE}])
        for table, expected in _ROW_CHECKSUMS.items():
            if self._db.execute(f"SELECT count(*) FROM {table} WHERE crc IS NOT {expected}").fetchone()[0]:
                raise ValueError(f"a row of {table} fails its checksum")
        sync_file = SyncFile(self._files.folder, kind=())
        if self._db.execute("SELECT seal FROM meta").fetchone()[0] < sync_file.read():
            raise StorageError(
                f"{wal_of(self._data.path)} is damaged or missing, and writes that were synced to it are lost: restore "
                f"the folder from a backup, or delete {sync_file.path} to accept the loss and start without them"
            )
        self._read_maps()
        self._read_topics(self._read_runs())
        self._read_cursors(_OPTIONAL_TABLE in tables)
        # Format 1 does not say which topics it has forgotten, or when.
        self._clock.saw(self._clock.now())
        self._manifest.forgotten_through = self._clock.stamp

    def _read_maps(self) -> None:
        maps, decode_row = self._journal.maps, msgspec.msgpack.Decoder(_Row).decode
        for id, crc, body in self._db.execute("SELECT id, crc, body FROM entries"):
            db, slot = divmod(id, 1 << _SLOT_BITS)
            maps.restore(db, slot, *decode_row(_checked(crc, body, id)))
        decode = msgspec.msgpack.Decoder(_Transaction).decode
        for crc, body in self._db.execute("SELECT crc, body FROM journal ORDER BY id"):
            transaction = decode(_checked(crc, body, 0))
            self._clock.saw(transaction.stamp)
            self._receipts.restore(transaction.receipts, transaction.latest, self._clock.now())
            for changes in transaction.changes:
                if changes.cleared:
                    maps.restore_clear(changes.db)
                for slot, row in zip(changes.slots, changes.rows, strict=True):
                    maps.restore(changes.db, slot, *row)
        maps.finish_loading()

    def _read_runs(self) -> dict[int, int]:
        """Format 1 stored with each record the number of the opening, or run, that wrote it. Format 2 goes by stamps.

        Returns a stamp for each run that is above those of all records of earlier runs.
        """
        newest = self._history.check()
        names = dict(self._db.execute("SELECT id, name FROM runs"))
        began, stamp = {}, 0
        for run in sorted(names.keys() | newest.keys()):
            began[run] = stamp + 1
            stamp = max(stamp + 1, newest.get(run, 0))
        self._clock.saw(stamp)
        self._openings.began = [(names[run], began[run]) for run in sorted(names)]
        return began

    def _read_topics(self, began: dict[int, int]) -> None:
        """A map's log is of no use after a restart. Nor is a topic's that was evicted, and has been created again."""
        newest = f"SELECT last, offset + size, stamp, {RECORD_INTACT} FROM records WHERE log = ? ORDER BY last DESC"
        topics: dict[bytes, Log] = {}
        heads = 0
        for id, db, name, start, offset, run in self._db.execute(
            "SELECT id, db, name, floor, offset, run FROM logs ORDER BY id"
        ):
            last = self._db.execute(f"{newest} LIMIT 1", (id,)).fetchone()
            head, head_offset, stamp, intact = last or (start, offset, id, True)
            if not intact:
                raise ValueError(f"the last record of {shown(name)} fails its checksum")
            heads += head
            self._clock.saw(stamp)
            if db == ops.TOPICS:
                log = topics[name] = Log(topics[name].slot if name in topics else len(topics), id, db, name)
                log.start, log.start_offset, log.start_stamp = start, offset, began.get(run, 0)
                log.head, log.head_offset, log.newest, log.saved = head, head_offset, stamp, True
                self._logs.mark_dirty(log)
        self._logs.slots.extend(topics.values())
        trimmed_at, forgotten = self._db.execute("SELECT appended, forgotten FROM meta").fetchone()
        (written_at,) = self._db.execute("SELECT appended FROM records ORDER BY rowid DESC LIMIT 1").fetchone() or (0,)
        if max(trimmed_at, written_at) != forgotten + heads:
            raise ValueError("the end of a topic's history is missing")

    def _read_cursors(self, has_forgotten: bool) -> None:
        cursors, slots = self._journal.cursors, self._slots_by_id()
        rows = self._db.execute("SELECT abs(log), name, number, claim, ttl, expires FROM cursors")
        for slot, (id, name, number, claim, ttl, expires) in enumerate(row for row in rows if row[0] in slots):
            cursors.restore(slot, Cursor(slots[id], name, number, claim, ttl, expires))
        for (hashed,) in self._db.execute(f"SELECT hash FROM {_OPTIONAL_TABLE}") if has_forgotten else ():
            cursors.restore_hash(hashed)

    def _read_own_pages(self) -> None:
        for page in self._data.read():
            if page.kind == Kind.TOPICS:
                self._journal.topics.load_page(page.number, page.body)
            elif page.kind == Kind.MANIFEST:
                self._manifest = msgspec.msgpack.decode(page.body, type=Manifest)

    def _slots_by_id(self) -> dict[int, int]:
        return {log.id: log.slot for log in self._logs.slots if log}

    # Writing

    def _convert(self) -> None:
        disk, data = self._store.disk, self._data
        self._remove_unlisted_segments()
        if self._db.execute("PRAGMA journal_mode = DELETE").fetchone() != ("delete",):  # this empties the WAL
            raise StorageError(f"cannot convert {data.path} while another program has it open")
        SyncFile(self._files.folder).remove()
        needed = sum(part.dirty_bytes for part in paged_parts(self._journal).values()) + 256 * len(self._logs.slots)
        needed += needed // 8 + 4 * self._segment_bytes
        for_a_copy = needed + 3 * data.path.stat().st_size // 2
        if self._history.damaged:
            logger.error("%s is damaged: the messages that cannot be read will be a loss to receivers", data.path)
            needed = for_a_copy
        disk.measure()
        if disk.free < needed:
            raise self._store.no_room(f"{format_size(needed)} must be free")
        self._files.create(segment_name(_FIRST_POSITION, 0))
        self._files.sync_names()
        if disk.free >= for_a_copy:
            self._replace_file()
        else:
            self._change_file()

    def _replace_file(self) -> None:
        for _ in self._copy_history():
            pass
        with drafting(self._data.path) as draft:
            self._write_pages(draft)
        self._data.reopen()
        self._files.sync_names()

    def _change_file(self) -> None:
        with self._data.transaction():
            self._data.add_tables()
            self._write_pages(self._data)
            for table in (*_TABLES, _OPTIONAL_TABLE):
                self._db.execute(f"DROP TABLE IF EXISTS {table}")

    def _write_pages(self, target: DataFile) -> None:
        reached = Reached(stamp=self._clock.stamp)
        for kind, part in paged_parts(self._journal).items():
            for number in part.dirty_pages():
                target.write([Page.of(kind, number, part.take_page(number))], reached)
        receipts = Page.of(Kind.RECEIPTS, 0, self._journal.maps.receipts())
        target.write([receipts, self._openings.page(), self._manifest.page()], reached)

    def _move_history(self) -> None:
        for last_row in self._copy_history():
            with self._data.transaction():
                self._db.execute("DELETE FROM records WHERE rowid <= ?", (last_row,))
                self._data.write([self._manifest.page()], Reached())
            while self._data.reusable_bytes:
                self._data.shrink(self._segment_bytes)
        with self._data.transaction():
            self._db.execute("DROP TABLE records")

    def _copy_history(self) -> Iterator[int]:
        """Writes and syncs one segment at a time, and adds it to the manifest. Yields the last row that it covers.

        A damaged row is left out, and is a `Loss` when it is read.
        """
        slots, listed, last_row = self._slots_by_id(), self._manifest.segments, 0
        for start in count(len(listed)):
            segment = Segment(self._files, start, _GENERATION, listed[-1].newest if listed else 0)
            self._files.create(segment.name)
            blocks = BlockWriter()
            blocks.begin(start, 0)
            with contextlib.closing(self._history.records(last_row)) as records:
                for last_row, id, record in records:  # noqa: B007
                    if id in slots:
                        blocks.add(slots[id], record)
                    if blocks.end - segment.size >= min(_WRITE_BYTES, self._segment_bytes // 4):
                        _append(blocks, segment)
                    if segment.sealed_size >= self._segment_bytes:
                        break
            _append(blocks, segment)
            if not segment.size:
                return
            while not segment.sealed:
                segment.seal_some()
            self._files.sync(segment.name)
            self._files.sync_names()
            listed.append(stored_segment(segment))
            yield last_row

    def _remove_unlisted_segments(self) -> None:
        """Frees the room that an attempt took, but for what the data file has come to depend on."""
        kept = set()
        if self._data.version() == FORMAT:
            self._read_own_pages()
            kept = {segment_name(stored.start, stored.generation) for stored in self._manifest.segments}
            kept.add(segment_name(_FIRST_POSITION, 0))
        draft_of(self._data.path).unlink(missing_ok=True)
        self._files.close_all()
        for name in set(self._files.names()) - kept:
            self._files.remove(name)


def _append(blocks: BlockWriter, segment: Segment) -> None:
    entries = blocks.finish()
    segment.append(blocks.take_parts(), entries)


def _checked(crc: int, body: object, row_id: int) -> bytes:
    if not isinstance(body, bytes) or crc32(body, row_id % 0xFFFFFFFF) != crc:
        raise ValueError("an entry fails its checksum")
    return body
