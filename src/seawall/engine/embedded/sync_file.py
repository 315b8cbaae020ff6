"""A file beside the WAL that says how much of it is on the disk.

SQLite takes a damaged frame for the WAL's end, and silently drops all later commits. To detect that, the engine now and
then commits a counter, called a seal, and this file holds the last seal that was synced. If the database opens with a
lower seal, synced writes were lost. The file exists only while a WAL does.
"""

import os
from pathlib import Path

import msgspec

from seawall.engine.embedded.checksums import checksum


class SyncFile:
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
