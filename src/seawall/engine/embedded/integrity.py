"""Detects the damage that SQLite does not.

SQLite does not checksum its pages, so every row carries a CRC of its own.

SQLite also takes a damaged frame for the WAL's end, and silently drops all later commits. To detect that, the engine
now and then commits a counter, called a seal, and the sync file holds the last seal that was synced. If the database
opens with a lower seal, synced writes were lost.
"""

import os
from pathlib import Path
from zlib import crc32

import msgspec

_encode = msgspec.msgpack.Encoder().encode


def checksum(*columns: object) -> int:
    """Also an SQL function of this name."""
    return crc32(_encode(columns))


RECORD_INTACT = "header_crc IS checksum(log, last, count, offset, size, stamp, run)"
"""An SQL condition on a row of `records`. It leaves the body unread."""

ROW_CHECKSUMS = {
    "runs": "checksum(id, name)",
    "logs": "checksum(id, db, name, floor, offset, run)",
    "cursors": "checksum(log, name, number, claim, ttl, expires)",
}
"""What `crc` must equal, in the tables whose rows have no body."""


class SyncFile:
    """A file beside the WAL that says how much of it is on the disk. It exists only while a WAL does."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "seawall.synced"

    def read(self) -> int:
        """Returns the last synced seal, or 0 if the file is missing or a power cut tore it."""
        try:
            seal, crc = msgspec.json.decode(self.path.read_bytes(), type=tuple[int, int])
        except (FileNotFoundError, msgspec.DecodeError):
            return 0
        return seal if checksum(seal) == crc else 0

    def write(self, seal: int) -> None:
        """Overwrites the file in place, which works even on a full disk."""
        with open(os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_SYNC, 0o600), "wb") as file:
            file.write(b"[%20d,%10d]\n" % (seal, checksum(seal)))

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)
