"""The data folder and its SQLite file: the lock, the format, transactions, and what a failure is called.

A commit is a write to SQLite's WAL with no fsync, so it survives the process and takes microseconds. `Syncer` takes it
on to the disk. SQLite does not checksum its pages, so each row that holds users' data has a CRC.
"""

import contextlib
import fcntl
import os
import shutil
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from seawall.errors import Error, Full, StorageError

FORMAT = 1
APPLICATION_ID = int.from_bytes(b"SWAL")
WAL_BYTES = 16 * 1024 * 1024  # the size to which the WAL is cut back, and past which it is emptied

_SCHEMA = f"""
PRAGMA page_size = 8192;
PRAGMA auto_vacuum = INCREMENTAL;
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT};
BEGIN;
CREATE TABLE meta (runs INTEGER, checkpoints INTEGER);
INSERT INTO meta VALUES (0, 0);
CREATE TABLE entries (id INTEGER PRIMARY KEY, crc INTEGER, body BLOB);
CREATE TABLE journal (id INTEGER PRIMARY KEY, crc INTEGER, body BLOB);
CREATE TABLE logs (id INTEGER PRIMARY KEY, db INTEGER, name BLOB, floor INTEGER, offset INTEGER, run INTEGER);
CREATE TABLE records (log INTEGER, last INTEGER, count INTEGER, offset INTEGER, size INTEGER, stamp INTEGER,
                      run INTEGER, crc INTEGER, body BLOB);
CREATE UNIQUE INDEX records_by_log ON records (log, last);
CREATE TABLE cursors (log INTEGER, name BLOB, number INTEGER, claim INTEGER, ttl INTEGER, expires INTEGER,
                      PRIMARY KEY (log, name)) WITHOUT ROWID;
COMMIT;
"""


class Store:
    """With no folder, the database is in memory."""

    def __init__(self, folder: Path | None) -> None:
        self.path = folder / "seawall.db" if folder else None
        with self.opening(), contextlib.ExitStack() as cleanup:
            if self.path is None:
                self.db = sqlite3.connect(":memory:", isolation_level=None)
                self.db.executescript(_SCHEMA)
            else:
                cleanup.callback(os.close, _lock(self.path.parent))
                if not self.path.exists():
                    _create(self.path)
                self.db = connect(self.path)
            cleanup.callback(self.db.close)
            self._check_format()
            self.run: int = self.db.execute("SELECT ifnull(max(runs), 0) + 1 FROM meta").fetchone()[0]
            """How many times the data has been opened, with this one."""
            self._cleanup = cleanup.pop_all()

    def start_run(self) -> None:
        """The first write. It comes once the data is loaded, so that a damaged file is left as it was found."""
        self.db.execute("PRAGMA journal_mode = WAL")
        self.db.execute("UPDATE meta SET runs = ?", (self.run,))

    def _check_format(self) -> None:
        if self.db.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
            raise self.damaged("it is empty, or not Seawall's")
        (version,) = self.db.execute("PRAGMA user_version").fetchone()
        if version != FORMAT:
            raise StorageError(f"{self.path} has format {version}, and this Seawall reads {FORMAT}: upgrade Seawall")

    @contextlib.contextmanager
    def opening(self) -> Iterator[None]:
        """Names the cause of whatever goes wrong while the data is opened and loaded."""
        try:
            yield
        except sqlite3.Error as error:
            raise self.explain(error) from error
        except OSError as error:
            folder = self.path and self.path.parent
            raise StorageError(f"cannot use {folder} as the data folder: {error.strerror}") from error

    def begin(self) -> None:
        self.db.execute("BEGIN")

    def commit(self) -> None:
        self.db.execute("COMMIT")

    def rollback(self) -> None:
        self.db.rollback()

    @contextlib.contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        self.begin()
        try:
            yield self.db
            self.commit()
        except BaseException:
            self.rollback()
            raise

    def shrink(self, spare_pages: int = 2048, step: int = 256) -> bool:
        """Gives some free pages back to the file system. Returns whether there are more to give."""
        free: int = self.db.execute("PRAGMA freelist_count").fetchone()[0]
        if free > spare_pages:
            self.db.executescript(f"PRAGMA incremental_vacuum({step})")
        return free - step > spare_pages

    def free_bytes(self) -> int | None:
        return shutil.disk_usage(self.path.parent).free if self.path else None

    def damaged(self, detail: str) -> StorageError:
        return StorageError(f"the data file {self.path} is damaged ({detail}): restore the folder from a backup")

    def explain(self, error: sqlite3.Error) -> Error:
        name = getattr(error, "sqlite_errorname", "SQLITE_CORRUPT")  # Python raises some itself, on text it cannot read
        if name in ("SQLITE_FULL", "SQLITE_IOERR_WRITE", "SQLITE_IOERR_SHMSIZE"):
            return Full(f"cannot write to {self.path}: the disk is full or failing ({error}); free some space")
        if name.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR")):
            return self.damaged(str(error))
        return StorageError(f"cannot use the data file {self.path}: {error}")

    def close(self) -> None:
        self._cleanup.close()


def connect(path: Path) -> sqlite3.Connection:
    db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
    try:
        db.executescript(
            "PRAGMA synchronous = NORMAL; PRAGMA wal_autocheckpoint = 0; PRAGMA secure_delete = OFF;"
            f"PRAGMA cache_size = -4096; PRAGMA journal_size_limit = {WAL_BYTES};"
        )
    except sqlite3.Error:
        db.close()
        raise
    return db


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
    if path.with_name(path.name + "-wal").exists():
        raise StorageError(f"the data file {path} is missing, but its WAL is there: restore the folder from a backup")
    draft = path.with_suffix(".new")
    draft.unlink(missing_ok=True)
    draft.touch(0o600)  # SQLite gives the WAL the same mode
    with contextlib.closing(sqlite3.connect(draft, isolation_level=None)) as db:
        db.executescript("PRAGMA journal_mode = OFF;" + _SCHEMA)
    draft.rename(path)
