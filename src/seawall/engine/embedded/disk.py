"""The room on the data folder's disk, and a reserve of it for when that runs out.

Even a delete is a commit, and needs room before it gives any back. So the node reserves some in an unlinked file, and
releases it when the disk fills. Until it can reserve that space again, nothing that adds data may be written.
"""

import os
import shutil
import tempfile
from pathlib import Path

from seawall.base.limits import KIB, MIB

MIN_RESERVE_BYTES = 4 * MIB
MAX_RESERVE_BYTES = 64 * MIB
_BOUNDLESS = 1 << 62


class Disk:
    """Measures the free space, and holds the reserve. Sizes are in bytes. With no folder, there is always room."""

    def __init__(self, folder: Path | None) -> None:
        self.free = _BOUNDLESS
        """The free space when it was last measured."""
        self.reserve = 0
        self.full = bool(folder)
        """True while the reserve is not held, which means that writes may not add data."""
        self._folder = folder
        self._file = tempfile.TemporaryFile(dir=folder, buffering=0) if folder else None  # noqa: SIM115
        if folder:
            self.measure()
            held = sum(path.stat().st_size for path in folder.iterdir())
            self.reserve = min(max((self.free + held) // 8, MIN_RESERVE_BYTES), MAX_RESERVE_BYTES)

    def measure(self) -> None:
        if self._folder:
            self.free = shutil.disk_usage(self._folder).free

    @property
    def spare(self) -> int:
        """What is free beyond the reserve. It may be negative."""
        return self.free - self.reserve if self.full else self.free

    @property
    def low(self) -> bool:
        return self.spare < self.reserve

    def share(self, most: int) -> int:
        """How much may wait for a checkpoint or a sync: a quarter of the spare room, from 512 KiB up to `most`.

        Commits must be copied into the data file before they can be freed, so they cannot be allowed to fill the disk.
        """
        return min(max(self.spare // 4, 512 * KIB), most)

    def release(self) -> bool:
        """Gives the reserve back to the file system. Returns false if it was not held."""
        if self.full or not self._file:
            return False
        self._file.truncate(0)
        self.full = True
        self.measure()
        return True

    def refill(self, needed: int) -> None:
        """Takes the reserve again, if that leaves `needed` bytes free and some to spare."""
        self.measure()
        if self._file and self.full and self.spare >= needed + self.reserve // 4:
            try:
                _allocate(self._file.fileno(), self.reserve)
                self.full = False
            except OSError:
                self._file.truncate(0)
            self.measure()

    def close(self) -> None:
        if self._file:
            self._file.close()


def _allocate(file: int, size: int) -> None:
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(file, 0, size)
    else:  # macOS
        os.pwrite(file, bytes(size), 0)
