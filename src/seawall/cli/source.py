"""Where `publish`, `load` and `restore` read from: a file or a pipe, a bounded piece at a time."""

import os
import stat
from collections.abc import AsyncIterator
from pathlib import Path

from seawall.cli.descriptors import Descriptor
from seawall.cli.lines import Splitter
from seawall.errors import Invalid
from seawall.wire.limits import KIB

READ_BYTES = 256 * KIB


class Source:
    """Open it before the loop runs: a named pipe waits here for its writer."""

    def __init__(self, path: Path | None) -> None:
        named = path if path != Path("-") else None
        self.name = str(named or "standard input")
        try:
            self.number = os.open(named, os.O_RDONLY) if named else 0
            about = os.fstat(self.number)
        except OSError as error:
            raise self._unreadable(error) from None
        self.size = about.st_size if stat.S_ISREG(about.st_mode) else None
        self.is_terminal = os.isatty(self.number)

    async def read(self, max_line: int) -> AsyncIterator[tuple[list[bytes], int]]:
        """For each read until the end, the lines that it completes and how many bytes it took."""
        descriptor, splitter = Descriptor(self.number), Splitter(max_line)
        while True:
            try:
                chunk = await descriptor.read(READ_BYTES)
            except OSError as error:
                raise self._unreadable(error) from None
            yield splitter.feed(chunk), len(chunk)
            if not chunk:
                return

    def _unreadable(self, error: OSError) -> Invalid:
        return Invalid(f"cannot read {self.name}: {error.strerror}")
