"""A file beside the WAL that says how much of it is on the disk.

SQLite takes a damaged frame for the WAL's end, and drops all later commits without a word. So the engine numbers a
commit now and then, a seal, and the last seal that was synced is kept here. The file is there only while a WAL is.
"""

import os
from pathlib import Path

import msgspec

from seawall.engine.embedded.checksums import checksum


class SyncFile:
    def __init__(self, folder: Path) -> None:
        self.path = folder / "seawall.synced"

    def read(self) -> int:
        """0 if there is none, or if a power cut tore it."""
        try:
            seal, crc = msgspec.json.decode(self.path.read_bytes(), type=tuple[int, int])
        except (FileNotFoundError, msgspec.DecodeError):
            return 0
        return seal if checksum(seal) == crc else 0

    def write(self, seal: int) -> None:
        """In place, which a full disk allows."""
        with open(os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_SYNC, 0o600), "wb") as file:
            file.write(b"[%20d,%10d]\n" % (seal, checksum(seal)))

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)
