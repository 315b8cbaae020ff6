"""Takes commits from the page cache to the disk, on a thread, so that the loop never waits for an fsync."""

import contextlib
import threading
from collections.abc import Callable

from seawall.engine.embedded.integrity import SyncFile
from seawall.engine.embedded.segments.commit_log import CommitLog
from seawall.engine.embedded.segments.files import NO_DESCRIPTOR, DiskFiles


class Syncer:
    """Syncs the commit log every `every_s` seconds, and when asked. Its thread calls `on_synced` after each time."""

    def __init__(
        self, commit_log: CommitLog, files: DiskFiles, every_s: float, on_synced: Callable[[], object]
    ) -> None:
        """The commit log must be on the disk already."""
        self.synced = commit_log.end
        """The position up to which the commit log is on the disk."""
        self._commit_log, self._files, self._every_s, self._on_synced = commit_log, files, every_s, on_synced
        self._sync_file, self._recorded = SyncFile(files.folder), -1
        self._record()
        self._syncing = threading.Lock()
        self._due, self._closing = threading.Event(), False
        self._thread = threading.Thread(target=self._run, name="seawall-sync", daemon=True)
        self._thread.start()

    def keeping_up(self, limit_bytes: int) -> bool:
        """Starts a sync early if much is unsynced. False if that is past the limit, and commits should wait."""
        unsynced = self._commit_log.end - self.synced
        if unsynced > limit_bytes // 4:
            self._due.set()
        return unsynced < limit_bytes or self._commit_log.failure is not None

    def sync(self) -> None:
        """Returns once all that was written before the call is on the disk, or raises `OSError`. It is thread-safe.

        After a failed fsync the system may have dropped the pages, and a second fsync would not say so. So the failure
        is final.
        """
        log = self._commit_log
        with self._syncing:
            if log.failure:
                raise log.failure.with_traceback(None)
            # The loop goes on meanwhile. Read in this order, the names cover every byte before `end`.
            end = log.end
            active = log.active.name
            closed = log.unsynced[:]
            try:
                if closed or end > self.synced:
                    for name in dict.fromkeys([*closed, active]):
                        self._files.sync(name)
                if closed:
                    self._files.sync_names()
            except OSError as error:
                if error.errno not in NO_DESCRIPTOR:
                    log.failure = error
                raise
            del log.unsynced[: len(closed)]
            self.synced = end
            self._record()

    def _record(self) -> None:
        if self.synced != self._recorded:
            with contextlib.suppress(OSError):  # an older sync file is still true, and the next sync tries again
                self._sync_file.write(self.synced)
                self._recorded = self.synced

    def _run(self) -> None:
        while not self._closing:
            asked = self._due.wait(self._every_s)
            self._due.clear()
            with contextlib.suppress(OSError):
                self.sync()
                if asked:
                    self._on_synced()

    def close(self) -> None:
        """Stops the thread, and syncs once more."""
        self._closing = True
        self._due.set()
        self._thread.join()
        self.sync()
