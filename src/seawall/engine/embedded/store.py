"""The data folder and its SQLite file: the lock, the format, transactions, and the errors for its failures.

A commit is a write to SQLite's WAL with no fsync, so it survives the process and takes microseconds. `Syncer` takes it
on to the disk. All but the topics' history is checked when the file is opened, and history as it is read.
"""

import contextlib
import fcntl
import os
import secrets
import sqlite3
from collections.abc import Iterator
from pathlib import Path

import msgspec

from seawall.engine.embedded.disk import Disk
from seawall.engine.embedded.integrity import ROW_CHECKSUMS, SyncFile, checksum
from seawall.errors import Error, Full, StorageError

FORMAT = 1
APPLICATION_ID = int.from_bytes(b"SWAL")
PAGE_BYTES = 8192
KEPT_RUNS = 10_000

_SCHEMA = f"""
PRAGMA page_size = {PAGE_BYTES};
PRAGMA auto_vacuum = INCREMENTAL;
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT};
BEGIN;
CREATE TABLE meta (seal INTEGER, checkpoints INTEGER, appended INTEGER, forgotten INTEGER);
INSERT INTO meta VALUES (0, 0, 0, 0);
CREATE TABLE runs (id INTEGER PRIMARY KEY, name BLOB, crc INTEGER);
CREATE TABLE entries (id INTEGER PRIMARY KEY, crc INTEGER, body BLOB);
CREATE TABLE journal (id INTEGER PRIMARY KEY, crc INTEGER, body BLOB);
CREATE TABLE logs (id INTEGER PRIMARY KEY, db INTEGER, name BLOB, floor INTEGER, offset INTEGER, run INTEGER,
                   crc INTEGER);
CREATE TABLE records (log INTEGER, last INTEGER, count INTEGER, offset INTEGER, size INTEGER, stamp INTEGER,
                      run INTEGER, header_crc INTEGER, appended INTEGER, crc INTEGER, body BLOB);
CREATE UNIQUE INDEX records_by_log ON records (log, last);
CREATE TABLE cursors (log INTEGER, name BLOB, number INTEGER, claim INTEGER, ttl INTEGER, expires INTEGER, crc INTEGER,
                      PRIMARY KEY (log, name)) WITHOUT ROWID;
COMMIT;
"""


class Store:
    """The open SQLite database, checked for damage. With no folder, it is in memory."""

    def __init__(self, folder: Path | None) -> None:
        self.path = folder / "seawall.db" if folder else None
        self.sync_file = SyncFile(folder) if folder else None
        self._running = False
        with self.opening(), contextlib.ExitStack() as cleanup:
            if self.path is None:
                self.db = _blank()
            else:
                cleanup.callback(os.close, _lock(self.path.parent))
                if not self.path.exists():
                    _create(self.path)
                self.db = connect(self.path)
            cleanup.callback(self._disconnect)
            self.db.create_function("checksum", -1, checksum, deterministic=True)
            self._check_format()
            self._check_tables()
            self.seal: int = self.db.execute("SELECT seal FROM meta").fetchone()[0]
            self._check_sync_file()
            self.runs: dict[bytes, int] = dict(self.db.execute("SELECT name, id FROM runs"))
            """The number of each run, by its random name. A run is one opening of the file.

            Once a file has been copied, the two copies get different names for their later runs.
            """
            self.run_name = secrets.token_hex(6).encode()
            self.run = self.runs[self.run_name] = max(self.runs.values(), default=0) + 1
            self.disk = cleanup.enter_context(contextlib.closing(Disk(folder)))
            self._cleanup = cleanup.pop_all()

    def start_run(self, appended: int) -> None:
        """Records this run. It is the first write, and follows loading, so a damaged file is left as it was found."""
        self.db.execute("PRAGMA journal_mode = WAL")
        with self.transaction() as db:
            db.execute("CREATE TABLE IF NOT EXISTS forgotten_cursors (hash INTEGER PRIMARY KEY)")
            db.execute(
                "INSERT INTO runs VALUES (?, ?, ?)", (self.run, self.run_name, checksum(self.run, self.run_name))
            )
            db.execute("DELETE FROM runs WHERE id <= ?", (self.run - KEPT_RUNS,))
            self.add_seal(appended)
        self._running = True

    def add_seal(self, appended: int) -> None:
        """Commits the next seal. A WAL that has it has all earlier commits: see `integrity.py`."""
        self.db.execute("UPDATE meta SET seal = ?, appended = ?", (self.seal + 1, appended))
        self.seal += 1

    def _check_format(self) -> None:
        if self.db.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
            raise self.damaged("it is empty, or not Seawall's")
        (version,) = self.db.execute("PRAGMA user_version").fetchone()
        if version != FORMAT:
            raise StorageError(f"{self.path} has format {version}, and this Seawall reads {FORMAT}: upgrade Seawall")

    def _check_tables(self) -> None:
        """Checks every table but `records`, which may hold gigabytes. Checking `sqlite_master` covers free pages."""
        schema = "SELECT * FROM sqlite_master"
        with contextlib.closing(_blank()) as blank:
            if not set(self.db.execute(schema)) >= set(blank.execute(schema)):
                raise self.damaged("its tables are not those of its format")
        tables = self.db.execute("SELECT name FROM sqlite_master WHERE type = 'table' AND name != 'records'").fetchall()
        for (table,) in (("sqlite_master",), *tables):
            if self.db.execute("SELECT * FROM pragma_quick_check(?)", (table,)).fetchall() != [("ok",)]:
                raise self.damaged(f"the table {table} is malformed")
        for table, expected in ROW_CHECKSUMS.items():
            if self.db.execute(f"SELECT count(*) FROM {table} WHERE crc IS NOT {expected}").fetchone()[0]:
                raise self.damaged(f"a row of {table} fails its checksum")

    def _check_sync_file(self) -> None:
        if self.sync_file and self.seal < self.sync_file.read():
            raise StorageError(
                f"{self.path}-wal is damaged or missing, and writes that were synced to it are lost: restore the "
                f"folder from a backup, or delete {self.sync_file.path} to accept the loss and start without them"
            )

    @contextlib.contextmanager
    def opening(self) -> Iterator[None]:
        """Turns any failure to open or load the data into an `Error` that names the cause."""
        try:
            yield
        except sqlite3.Error as error:
            raise self.explain(error) from error
        except OSError as error:
            folder = self.path and self.path.parent
            raise StorageError(f"cannot use {folder} as the data folder: {error.strerror}") from error
        except Error:
            raise
        except (TypeError, ValueError, LookupError, OverflowError, msgspec.DecodeError) as error:
            raise self.damaged(f"it holds what no node wrote: {error}") from error

    def commit(self) -> None:
        self.db.execute("COMMIT")

    @contextlib.contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        self.db.execute("BEGIN")
        try:
            yield self.db
            self.commit()
        except BaseException:
            self.db.rollback()
            raise

    def reusable_bytes(self) -> int:
        """The size of the file's free pages."""
        pages: int = self.db.execute("PRAGMA freelist_count").fetchone()[0]
        return pages * PAGE_BYTES

    def shrink(self) -> bool:
        """Gives some free pages back to the file system. Returns whether there are more to give."""
        kept, step = (0, 32) if self.disk.low else (2048, 256)
        free = self.reusable_bytes() // PAGE_BYTES
        if free > kept:
            self.db.executescript(f"PRAGMA incremental_vacuum({step})")
        return free - step > kept

    def no_room(self, detail: str) -> Full:
        return Full(f"cannot write to {self.path}: the disk is full or failing ({detail}); free some space")

    def damaged(self, detail: str) -> StorageError:
        return StorageError(f"the data file {self.path} is damaged ({detail}): restore the folder from a backup")

    def explain(self, error: sqlite3.Error) -> Error:
        name = getattr(error, "sqlite_errorname", "SQLITE_CORRUPT")  # Python raises some itself, on text it cannot read
        if name in ("SQLITE_FULL", "SQLITE_IOERR_WRITE", "SQLITE_IOERR_SHMSIZE"):
            return self.no_room(str(error))
        if name.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR")):
            return self.damaged(str(error))
        return StorageError(f"cannot use the data file {self.path}: {error}")

    def close(self) -> None:
        self._cleanup.close()

    def _disconnect(self) -> None:
        """SQLite copies the WAL into the file as its last connection closes, and does not say if that fails."""
        if not self.path or not self.sync_file:
            self.db.close()
        elif self._running:
            self.db.close()
            if wal_of(self.path).exists():
                raise StorageError(
                    f"stopped with writes still in {wal_of(self.path)}, as the disk is full or another program has the "
                    "file open: nothing is lost, but keep the whole folder together"
                )
            self.sync_file.remove()
        else:
            _close_untouched(self.db, self.path)


def wal_of(path: Path) -> Path:
    return path.with_name(path.name + "-wal")


def connect(path: Path) -> sqlite3.Connection:
    db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
    try:
        db.executescript(
            "PRAGMA synchronous = NORMAL; PRAGMA wal_autocheckpoint = 0; PRAGMA secure_delete = OFF;"
            "PRAGMA cache_size = -4096;"
        )
    except sqlite3.Error:
        db.close()
        raise
    return db


def _blank() -> sqlite3.Connection:
    db = sqlite3.connect(":memory:", isolation_level=None)
    db.executescript(_SCHEMA)
    return db


def _close_untouched(db: sqlite3.Connection, path: Path) -> None:
    """Closes the database without a checkpoint, by making a read-only connection the last to close."""
    with contextlib.ExitStack() as readers:
        with contextlib.suppress(OSError, sqlite3.Error):
            if wal_of(path).stat().st_size:
                reader = sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)
                readers.enter_context(contextlib.closing(reader)).execute("PRAGMA user_version")
        db.close()


def _lock(folder: Path) -> int:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    lock = os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(lock)
        raise StorageError(f"another node is using the data folder {folder}: stop it, or choose another") from None
    return lock


def _create(path: Path) -> None:
    """The file appears whole or not at all, so one without a schema is damaged and never taken for new."""
    if wal_of(path).exists():
        raise StorageError(f"the data file {path} is missing, but its WAL is there: restore the folder from a backup")
    draft = path.with_suffix(".new")
    draft.unlink(missing_ok=True)
    draft.touch(0o600)  # SQLite gives the WAL the same mode
    with contextlib.closing(sqlite3.connect(draft, isolation_level=None)) as db:
        db.executescript("PRAGMA journal_mode = OFF;" + _SCHEMA)
    draft.rename(path)
