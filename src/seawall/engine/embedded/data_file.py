"""`seawall.db`: the checkpointed state, as pages of bytes in one SQLite table.

SQLite does not checksum what it stores, so each page has a CRC, and the row of `state` has their sum, which exposes a
page that is missing or out of date.

The file uses SQLite's rollback journal, and has one connection. With no WAL, new pages need room only once, and the
WAL-reset bug of SQLite before 3.51.3 cannot happen. After the engine has started, only the checkpoints' thread uses it.
"""

import contextlib
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple
from zlib import crc32

import msgspec
from msgspec import Struct

from seawall.engine.embedded.integrity import checksum

FORMAT = 2
APPLICATION_ID = int.from_bytes(b"SWAL")
SQLITE_PAGE_BYTES = 8192

TABLES = (
    "CREATE TABLE pages (id INTEGER PRIMARY KEY, crc INTEGER, body BLOB)",
    "CREATE TABLE state (crcs INTEGER, position INTEGER, stamp INTEGER, version INTEGER, crc INTEGER)",
)
_NUMBER_BITS = 40
_ROWS_AT_ONCE = 300  # each statement waits for Python's global lock, so there should be few


class Kind(IntEnum):
    """What a page holds. It is the high part of the page's id."""

    MAPS = 0
    TOPICS = 1
    CURSORS = 2
    RECEIPTS = 3
    MANIFEST = 4
    OPENINGS = 5


class Page(NamedTuple):
    """A row of the table. To write one with an empty body deletes the row."""

    id: int
    crc: int
    body: bytes

    @classmethod
    def of(cls, kind: Kind, number: int, body: bytes) -> "Page":
        id = kind << _NUMBER_BITS | number
        return cls(id, crc32(body, id % 0xFFFFFFFF), body)

    @property
    def kind(self) -> Kind:
        return Kind(self.id >> _NUMBER_BITS)

    @property
    def number(self) -> int:
        return self.id % (1 << _NUMBER_BITS)


class Reached(NamedTuple):
    """No page shows a commit that ends after `position`, or has a higher stamp or version than these."""

    position: int = 0
    stamp: int = 0
    version: int = 0


class StoredSegment(Struct, array_like=True, frozen=True):
    """A sealed segment. `Segment` and `StoredIndex` describe the fields."""

    start: int
    generation: int
    size: int
    live: int
    oldest: int
    newest: int
    index_at: int
    runs: int


class Manifest(Struct, array_like=True):
    """Where replay starts, and the segments before that position which have runs that a log may hold."""

    replay_from: int
    segments: list[StoredSegment]
    forgotten_through: int

    def page(self) -> Page:
        return Page.of(Kind.MANIFEST, 0, msgspec.msgpack.encode(self))


class DataFile:
    """The open database. Its methods raise `sqlite3.Error`, or `ValueError` for damage that SQLite does not see."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.reached = Reached()
        """As `read` found it. The commit log is on the disk up to its position."""
        self.reusable_bytes = 0
        """The size of the file's free pages."""
        self.db = _connect(path)

    def reopen(self) -> None:
        """Call it once another file has taken this one's place."""
        self.db.close()
        self.db = _connect(self.path)
        self.version()

    def version(self) -> int:
        """Reads the file for the first time. Returns its format."""
        self.db.executescript(
            "PRAGMA synchronous = EXTRA; PRAGMA secure_delete = OFF; PRAGMA temp_store = MEMORY;"
            "PRAGMA cache_size = -4096;"
        )
        if self.db.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
            raise ValueError("it is empty, or not Seawall's")
        version: int = self.db.execute("PRAGMA user_version").fetchone()[0]
        return version

    def tables(self) -> dict[str, str]:
        """The statement that made each table, by its name."""
        return dict(self.db.execute("SELECT name, sql FROM sqlite_master WHERE type = 'table'"))

    def check_tables(self, names: Iterable[str]) -> None:
        """Checking `sqlite_master` also covers the free pages."""
        for table in ("sqlite_master", *names):
            if self.db.execute("SELECT * FROM pragma_quick_check(?)", (table,)).fetchall() != [("ok",)]:
                raise ValueError(f"the table {table} is malformed")

    def read(self) -> Iterator[Page]:
        """Checks the file, and yields all its pages."""
        if not set(self.tables().values()) >= set(TABLES):
            raise ValueError("its tables are not those of its format")
        self.check_tables(("pages", "state"))
        ((crcs, *reached, crc),) = self.db.execute("SELECT * FROM state")
        self.reached = Reached(*reached)
        if crc != checksum(crcs, *reached):
            raise ValueError("its state fails its checksum")
        for page in map(Page._make, self.db.execute("SELECT * FROM pages")):
            if page != Page.of(page.kind, page.number, page.body):
                raise ValueError("a page fails its checksum")
            crcs -= page.crc
            yield page
        if crcs:
            raise ValueError("a page is missing, or out of date")
        self._count_free_pages()

    def add_tables(self) -> None:
        """Makes this an empty file of the present format."""
        for statement in TABLES:
            self.db.execute(statement)
        self.db.execute("INSERT INTO state VALUES (0, 0, 0, 0, ?)", (checksum(0, 0, 0, 0),))
        self.db.execute(f"PRAGMA user_version = {FORMAT}")

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """When the block ends, its changes are on the disk."""
        self.db.execute("BEGIN IMMEDIATE")
        try:
            yield
            self.db.execute("COMMIT")
        except BaseException:
            self.db.rollback()
            raise
        self._count_free_pages()

    def write(self, pages: Sequence[Page], reached: Reached) -> None:
        """Call it in a transaction."""
        ((crcs, *before, _),) = self.db.execute("SELECT * FROM state")
        crcs += sum(page.crc for page in pages if page.body) - self._sum("crc", pages)
        for some in _groups([page for page in pages if not page.body]):
            self.db.execute(f"DELETE FROM pages WHERE id IN ({_ids(some)})")
        for some in _groups([page for page in pages if page.body]):
            rows = ",".join(["(?, ?, ?)"] * len(some))
            self.db.execute(f"INSERT OR REPLACE INTO pages VALUES {rows}", [value for page in some for value in page])
        state = crcs, *map(max, before, reached)
        self.db.execute(
            "UPDATE state SET crcs = ?, position = ?, stamp = ?, version = ?, crc = ?", (*state, checksum(*state))
        )

    def stored_bytes(self, pages: Sequence[Page]) -> int:
        """The size of the rows that these pages would replace."""
        return self._sum("length(body)", pages)

    def _sum(self, column: str, pages: Sequence[Page]) -> int:
        query = f"SELECT ifnull(sum({column}), 0) FROM pages WHERE id IN "
        return sum(self.db.execute(f"{query}({_ids(some)})").fetchone()[0] for some in _groups(pages))

    def shrink(self, size: int) -> None:
        """Gives up to this many bytes of free pages back to the file system."""
        self.db.executescript(f"PRAGMA incremental_vacuum({max(1, size // SQLITE_PAGE_BYTES)})")
        self._count_free_pages()

    def _count_free_pages(self) -> None:
        self.reusable_bytes = self.db.execute("PRAGMA freelist_count").fetchone()[0] * SQLITE_PAGE_BYTES

    def close(self) -> None:
        """If a file of format 1 has a WAL, a read-only connection closes last, so that both stay as they are."""
        with contextlib.ExitStack() as readers:
            with contextlib.suppress(OSError, sqlite3.Error):
                if wal_of(self.path).stat().st_size:
                    reader = sqlite3.connect(f"{self.path.absolute().as_uri()}?mode=ro", uri=True)
                    readers.enter_context(contextlib.closing(reader)).execute("PRAGMA user_version")
            self.db.close()


def wal_of(path: Path) -> Path:
    return path.with_name(path.name + "-wal")


def draft_of(path: Path) -> Path:
    return path.with_suffix(".new")


@contextlib.contextmanager
def drafting(path: Path) -> Iterator[DataFile]:
    """Yields a new file with no pages, in a transaction. When the block ends, that file takes the place of `path`.

    So a file appears whole or not at all, and one without a schema is damaged and never taken for new.
    """
    draft = draft_of(path)
    draft.unlink(missing_ok=True)
    draft.touch(0o600)  # SQLite gives its journal the same mode
    with contextlib.closing(DataFile(draft)) as data:
        data.db.executescript(
            f"PRAGMA journal_mode = OFF; PRAGMA page_size = {SQLITE_PAGE_BYTES}; PRAGMA auto_vacuum = INCREMENTAL;"
        )
        with data.transaction():
            data.db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
            data.add_tables()
            yield data
    draft.rename(path)


def is_damage(error: sqlite3.Error) -> bool:
    name = getattr(error, "sqlite_errorname", "SQLITE_CORRUPT")  # Python raises some itself, on text it cannot read
    return name.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR", "SQLITE_TOOBIG"))


def _connect(path: Path) -> sqlite3.Connection:
    return sqlite3.connect(path, isolation_level=None, check_same_thread=False)


def _groups(pages: Sequence[Page]) -> Iterator[Sequence[Page]]:
    return (pages[at : at + _ROWS_AT_ONCE] for at in range(0, len(pages), _ROWS_AT_ONCE))


def _ids(pages: Sequence[Page]) -> str:
    return ",".join(str(page.id) for page in pages)
