"""Reads the table `records` of format 1, which holds the topics' history.

The releases of format 1 checked that table only as they read it, so a folder in use may have damage there. A scan stops
at the first damaged page. So the rows of a damaged table are listed from both ends of it and of its index, and are then
fetched one at a time.
"""

import contextlib
import sqlite3
from bisect import bisect_right
from collections.abc import Generator, Iterable, Iterator
from typing import Any
from zlib import crc32

import msgspec

from seawall.base.records import Record
from seawall.engine.embedded.data_file import DataFile, is_damage

RECORD_INTACT = "header_crc IS checksum(log, last, count, offset, size, stamp, run)"

_decode = msgspec.msgpack.Decoder(tuple[list[int], list[bytes | None], list[bytes | None]]).decode


class OldHistory:
    """Gives the intact rows, in the order in which they were written."""

    def __init__(self, data: DataFile) -> None:
        self.damaged = False
        """Whether `check` found damage to the table's structure. SQLite can then neither empty it nor drop it."""
        self._data, self._db = data, data.db
        self._rowids: list[int] = []
        self._heads: dict[int, int] = {}  # by log, the last event yielded. Damage to a row's id puts it out of order

    def check(self) -> dict[int, int]:
        """Looks for damage. Returns the newest stamp that each opening of the folder wrote, by its number."""
        with contextlib.suppress(ValueError), _passing_damage():
            self._data.check_tables(["records"])
            return self._newest_stamps()
        self.damaged, self._rowids = True, sorted(set(self._reachable_rowids()))
        return self._newest_stamps()

    def records(self, after_row: int) -> Generator[tuple[int, int, Record], None, None]:
        """Yields each later row's id, its log's id, and its events. Close it before changing the file."""
        columns = "log, last - count, offset, size, CAST(crc AS INTEGER), CAST(body AS BLOB)"
        for rowid, log, after, offset, size, crc, body in self._rows(columns, after_row):
            if body is not None and crc32(body) == crc and after >= self._heads.get(log, 0):
                record = Record(after, offset, size, *_decode(body))
                self._heads[log] = after + len(record.values)
                yield rowid, log, record

    def _newest_stamps(self) -> dict[int, int]:
        newest: dict[int, int] = {}
        for _, run, stamp in self._rows("run, stamp", 0):
            newest[run] = max(stamp, newest.get(run, 0))
        return newest

    def _rows(self, columns: str, after_row: int) -> Iterator[Any]:
        query = f"SELECT rowid, {columns} FROM records WHERE {RECORD_INTACT}"
        if self.damaged:
            for place in range(bisect_right(self._rowids, after_row), len(self._rowids)):
                yield from self._until_damage(f"{query} AND rowid = ?", self._rowids[place])
        else:
            yield from self._db.execute(f"{query} AND rowid > ? ORDER BY rowid", (after_row,))

    def _reachable_rowids(self) -> Iterator[int]:
        for order in ("ASC", "DESC"):
            yield from _numbers(self._until_damage(f"SELECT rowid FROM records NOT INDEXED ORDER BY rowid {order}"))
            for (log,) in self._db.execute("SELECT id FROM logs").fetchall():
                yield from _numbers(
                    self._until_damage(f"SELECT rowid FROM records WHERE log = ? ORDER BY last {order}", log)
                )

    def _until_damage(self, query: str, *parameters: int) -> Iterator[Any]:
        with _passing_damage():
            yield from self._db.execute(query, parameters)


def _numbers(rows: Iterable[tuple[object]]) -> Iterator[int]:
    return (value for (value,) in rows if isinstance(value, int))


@contextlib.contextmanager
def _passing_damage() -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        if not is_damage(error):
            raise
