"""Looks into an embedded engine's data folder, and makes its disk fail."""

# ruff: noqa: SLF001

import contextlib
import errno
import os
import shutil
import sqlite3

import msgspec

from seawall.engine.embedded import Tuning
from seawall.engine.embedded.data_file import Kind, Manifest, Page
from seawall.engine.embedded.segments.files import DiskFiles
from tests.support.waiting import until

EAGER = Tuning(tick_s=0.002, checkpoint_after_s=0, min_segment_bytes=1, max_segment_bytes=1 << 20)
"""Makes a checkpoint soon after every write."""


def at_rest(driver):
    """A context in which the engine's threads change no segment and no page."""
    return driver.engine._maintenance.checkpoints.changing_files


def crash_copy(driver, target):
    """The data folder as a killed node would leave it."""
    with at_rest(driver):
        return shutil.copytree(driver.folder, target)


def alter(folder, statement):
    with contextlib.closing(sqlite3.connect(folder / "seawall.db", isolation_level=None)) as db:
        return db.execute(statement).fetchall()


def manifest(folder):
    ((body,),) = alter(folder, f"SELECT body FROM pages WHERE id = {Page.of(Kind.MANIFEST, 0, b'').id}")
    return msgspec.msgpack.decode(body, type=Manifest)


async def checkpointed(driver):
    """Waits until a restart would replay nothing, and the segments that nothing needs are gone."""
    log = driver.engine._commit_log
    await until(lambda: log.replay_from == log.end and not log.garbage)


def segments(folder):
    return sorted(folder.glob("*.log"))


def size_of(paths):
    size = 0
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            size += path.stat().st_size
    return size


def contents(folder):
    """Every file's bytes, but for SQLite's index of a WAL, which reading changes."""
    return {path.name: path.read_bytes() for path in folder.iterdir() if not path.name.endswith("-shm")}


def no_space():
    return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@contextlib.contextmanager
def failing_commits(monkeypatch):
    """Each write to a segment stores half of its bytes, and then finds the disk full."""
    write = DiskFiles.write

    def write_half(self, name, at, parts):
        data = b"".join(parts)
        write(self, name, at, [data[: len(data) // 2]])
        raise no_space()

    with monkeypatch.context() as patch:
        patch.setattr(DiskFiles, "write", write_half)
        yield
