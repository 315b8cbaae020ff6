"""Checksums of small records, and the file that tells a power cut from damage.

Both leave a commit log that ends in a bad frame. The sync file holds the position up to which the log is known to be
on the disk. If the log ends before that, synced writes were lost.
"""

import os
from pathlib import Path
from zlib import crc32

import msgspec

_encode = msgspec.msgpack.Encoder().encode


def checksum(*columns: object) -> int:
    return crc32(_encode(columns))


class SyncFile:
    """Holds one number. `kind` is part of its checksum, so a number of another kind reads as none."""

    def __init__(self, folder: Path, kind: tuple[str, ...] = ("position",)) -> None:
        self.path, self._kind = folder / "seawall.synced", kind

    def read(self) -> int:
        """Returns 0 if the file is missing or a power cut tore it."""
        try:
            number, crc = msgspec.json.decode(self.path.read_bytes(), type=tuple[int, int])
        except (FileNotFoundError, msgspec.DecodeError):
            return 0
        return number if checksum(*self._kind, number) == crc else 0

    def write(self, number: int) -> None:
        """Overwrites the file in place, which works even on a full disk."""
        with open(os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_SYNC, 0o600), "wb") as file:
            file.write(b"[%20d,%10d]\n" % (number, checksum(*self._kind, number)))

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)
