"""Helpers for files that a user named."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from seawall.errors import Error


@contextlib.contextmanager
def explaining(kind: type[Error], what: str, advice: str = "") -> Iterator[None]:
    """Turns an `OSError` in the block into `kind`, with the text "WHAT: the system's reason; ADVICE"."""
    try:
        yield
    except OSError as error:
        raise kind(f"{what}: {error.strerror}{advice and '; '}{advice}") from None


def sync_folder(path: Path) -> None:
    """Syncs a folder's list of names, so that a power cut cannot undo a rename in it."""
    folder = os.open(path, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
