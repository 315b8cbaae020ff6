"""Where a dump goes. A file appears under its name only once it is whole and synced, and only its owner can read it."""

import contextlib
import os
import stat
import tempfile
from functools import partial
from pathlib import Path
from typing import Self

from seawall.base.files import explaining, sync_folder
from seawall.errors import Error


class Destination:
    """A dump's output.

    Create it before the event loop runs, since opening a named pipe blocks until it has a reader.
    """

    def __init__(self, path: Path | None) -> None:
        named = path if path != Path("-") else None
        self.name = str(named or "standard output")
        self.explained = partial(explaining, Error, f"cannot write {self.name}")
        self._unfinished: str | None = None
        with self.explained():
            if named is None:
                self.number = 1
            elif named.exists() and not named.is_file():
                self.number = os.open(named, os.O_WRONLY)
            else:
                self._final = final = Path(os.path.realpath(named))
                self.number, self._unfinished = tempfile.mkstemp(".partial", f"{final.name[:50]}.", final.parent)
            mode = os.fstat(self.number).st_mode
        self.is_file, self.is_terminal = stat.S_ISREG(mode), os.isatty(self.number)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._unfinished:
            with contextlib.suppress(OSError):
                os.unlink(self._unfinished)

    def finish(self) -> None:
        """Syncs the file, and gives it its final name."""
        with self.explained():
            if self.is_file:
                os.fsync(self.number)
            if self._unfinished:
                os.replace(self._unfinished, self._final)
                self._unfinished = None  # the earlier file is gone, even if the sync fails
                sync_folder(self._final.parent)

    def outcome(self) -> str:
        """Tells the user what the dump leaves behind if it stops now."""
        return f"{self.name} was not touched" if self._unfinished else "the dump is not whole"
