"""Copies the state in memory into the data file, so that a restart replays little and old segments can be deleted.

A checkpoint notes a position in the commit log, stores every page that has changed, and then moves the start of replay
to that position. Pages are taken a few at a time between commits, so they show later commits too, and perhaps only a
part of one. Replay sets that right, as long as the log has those commits. So a page is never stored before the log is
synced up to the moment at which the page was taken.

A segment's file is deleted only once the stored topics no longer hold its runs.

The loop only makes the pages. Syncing, SQLite and deleting run on one thread of their own.
"""

import sqlite3
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

from seawall.base.limits import KIB, MIB
from seawall.engine.clock import Clock
from seawall.engine.embedded.compaction import SPARE_SEGMENTS, Compaction
from seawall.engine.embedded.data_file import DataFile, Kind, Manifest, Page, Reached, StoredSegment
from seawall.engine.embedded.journal import Journal
from seawall.engine.embedded.log import NEVER
from seawall.engine.embedded.logs import Logs
from seawall.engine.embedded.segments.commit_log import CommitLog, total_size
from seawall.engine.embedded.segments.index import StoredIndex
from seawall.engine.embedded.segments.segment import Segment
from seawall.engine.embedded.store import Store
from seawall.engine.embedded.syncer import Syncer
from seawall.engine.embedded.tuning import Tuning
from seawall.errors import Error, Full

_STEP_BYTES = 512 * KIB
_ROW_BYTES = KIB  # what a page counts for beyond its body, so that a step of empty pages is short too
_KEPT_FREE_BYTES = 16 * MIB
_SHRINK_BYTES = 8 * MIB
_RETRY_AFTER_US = 250_000
_AFTER_WHEN_LOW_US = 1_000_000

Steps = Generator[bool, None, None]
"""Work in steps. It yields true if it can go on at once, and false if it waits for the thread."""


class Paged(Protocol):
    """State that is stored as numbered pages."""

    @property
    def dirty_bytes(self) -> int: ...

    def dirty_pages(self) -> list[int]: ...

    def take_page(self, id: int, /) -> bytes: ...

    def put_back(self, id: int, /) -> None: ...


def paged_parts(journal: Journal) -> dict[Kind, Paged]:
    return {Kind.TOPICS: journal.topics, Kind.CURSORS: journal.cursors, Kind.MAPS: journal.maps}


def stored_segment(segment: Segment) -> StoredSegment:
    index = segment.index
    assert isinstance(index, StoredIndex)
    extent = segment.size, segment.live, segment.oldest, segment.newest
    return StoredSegment(segment.start, segment.generation, *extent, index.at, index.count)


class Checkpoints:
    """Decides when to make a checkpoint, and makes it in steps. The thread calls `on_done` after each of its jobs."""

    def __init__(
        self,
        store: Store,
        clock: Clock,
        commit_log: CommitLog,
        logs: Logs,
        journal: Journal,
        compaction: Compaction,
        syncer: Syncer,
        tuning: Tuning,
        on_done: Callable[[], object],
    ) -> None:
        assert store.data
        self.changing_files = threading.Lock()
        """Held by the thread during each job."""
        self._store, self._disk, self._clock, self._log, self._logs = store, store.disk, clock, commit_log, logs
        self._journal, self._compaction, self._syncer, self._tuning = journal, compaction, syncer, tuning
        self._data: DataFile = store.data
        self._parts, self._on_done = paged_parts(journal), on_done
        self._thread = ThreadPoolExecutor(1, "seawall-checkpoint")
        self._steps: Steps | None = None
        self._ended = clock.now()
        self._failed = False
        self._wait_from = NEVER  # the position at which commits must wait for the work in progress
        self._covered_map_bytes = 0

    @property
    def behind(self) -> bool:
        """Whether commits should wait for `step`."""
        return self._log.end >= self._wait_from

    @property
    def owed_bytes(self) -> int:
        """About how much the next checkpoint may add to the data file."""
        return min(self._journal.map_bytes - self._covered_map_bytes, self._journal.maps.dirty_bytes)

    def step(self) -> bool:
        """Returns whether there is more to do at once."""
        self._steps = self._steps or self._begin()
        if self._steps is None:
            return False
        try:
            return next(self._steps)
        except BaseException as end:
            self._steps, self._wait_from, self._failed = None, NEVER, not isinstance(end, StopIteration)
            if self._failed:
                self._ended = self._clock.now()
                raise
            return True

    def _begin(self) -> Steps | None:
        """A checkpoint is due once it would free twice what it must write, and some segments' worth."""
        log, disk, tuning = self._log, self._disk, self._tuning
        waited_us = self._clock.now() - self._ended
        if self._failed and waited_us < _RETRY_AFTER_US:
            return None
        garbage = total_size(self._garbage_before(log.replay_from))
        gain = log.end - log.replay_from + garbage
        cost = sum(part.dirty_bytes for part in self._parts.values()) if gain else 0
        least = SPARE_SEGMENTS * log.segment_bytes
        due_at = disk.share(max(least, 2 * cost))
        if (disk.full or disk.low) and waited_us > _AFTER_WHEN_LOW_US:
            due_at = 1
        elif waited_us > (after_us := int(tuning.checkpoint_after_s * 1e6)):
            worthwhile = cost * after_us // (8 * waited_us)  # this falls as time passes
            due_at = min(due_at, max(worthwhile, 1 if garbage else tuning.min_segment_bytes))
        if gain >= due_at:
            if not self._failed:  # otherwise it is likely to fail again, and deletes must not wait for that
                self._wait_from = log.end + disk.share(max(4 * least, 2 * cost))
            return self._checkpoint()
        if self._data.reusable_bytes > (0 if disk.low else _KEPT_FREE_BYTES):
            return self._on_thread(lambda: self._data.shrink(disk.share(_SHRINK_BYTES) // 2))
        return None

    def _checkpoint(self) -> Steps:
        log = self._log
        if (self._failed or self._disk.low) and self._garbage_before(log.replay_from):
            yield from self._save(log.replay_from, [Kind.TOPICS], [])  # this frees room for the rest, and needs little
        log.close_active()
        position, map_bytes = log.end, self._journal.map_bytes
        receipts = Page.of(Kind.RECEIPTS, 0, self._journal.maps.receipts())
        while log.unsealed and log.unsealed[0].start < position:
            log.step()
            yield True
        yield from self._save(position, self._parts, [receipts])
        self._covered_map_bytes, self._ended = map_bytes, self._clock.now()

    def _garbage_before(self, position: int) -> list[Segment]:
        return [segment for segment in self._log.garbage if segment.start < position]

    def _save(self, position: int, kinds: Iterable[Kind], last: list[Page]) -> Steps:
        """Stores the dirty pages of these kinds. Then stores `last` with a manifest, and deletes the garbage.

        The segments are noted first, so the topics' pages show every trim that the manifest counts on. A batch that
        has no room does not stop the later ones, which may have deletes that make room.
        """
        self._compaction.collect()
        kept = [stored_segment(segment) for segment in self._log.segments if segment.start < position]
        garbage = self._garbage_before(position)
        batch: list[Page] = []
        size, refusal = 0, None
        for pages in self._take({kind: self._parts[kind].dirty_pages() for kind in kinds}):
            batch += pages
            size += sum(len(page.body) + _ROW_BYTES for page in pages)
            if size >= self._disk.share(self._tuning.batch_bytes):
                try:
                    yield from self._write(batch, [])
                except Full as error:
                    refusal = error.detached()
                batch, size = [], 0
            yield True
        if refusal:
            yield from self._write(batch, [])
            raise refusal
        manifest = Manifest(position, kept, self._logs.forgotten_through)
        yield from self._write(batch, [*last, manifest.page()])
        self._log.replay_from = position
        if garbage:
            yield from self._on_thread(lambda: self._delete_now(garbage))
            deleted = set(garbage)
            self._log.garbage = [segment for segment in self._log.garbage if segment not in deleted]

    def _take(self, dirty: dict[Kind, list[int]]) -> Iterator[list[Page]]:
        """Yields a step's worth of pages at a time."""
        pages: list[Page] = []
        size, enough = 0, min(_STEP_BYTES, self._tuning.batch_bytes)
        for kind, numbers in dirty.items():
            for number in numbers:
                pages.append(Page.of(kind, number, self._parts[kind].take_page(number)))
                size += len(pages[-1].body) + _ROW_BYTES
                if size >= enough:
                    yield pages
                    pages, size = [], 0
        yield pages

    def _write(self, taken: list[Page], others: list[Page]) -> Steps:
        reached = Reached(self._log.end, self._clock.stamp, self._clock.version)
        try:
            yield from self._on_thread(lambda: self._write_now(taken + others, reached))
        except Exception:
            for page in taken:
                self._parts[page.kind].put_back(page.number)
            raise

    def _write_now(self, pages: list[Page], reached: Reached) -> None:
        self._syncer.sync()
        if not self._fits(pages):
            with self._data.transaction():
                self._data.write([page for page in pages if page.kind in self._parts and not page.body], reached)
            if not self._fits(pages):
                raise self._store.no_room("a checkpoint does not fit")
        with self._data.transaction():
            self._data.write(pages, reached)

    def _delete_now(self, garbage: list[Segment]) -> None:
        for segment in garbage:
            self._store.files.remove(segment.name)

    def _fits(self, pages: list[Page]) -> bool:
        """SQLite's journal needs room for the rows that are replaced. Entries leave half of the reserve for deletes."""
        disk, stored = self._disk, [page for page in pages if page.body]
        disk.measure()
        old = self._data.stored_bytes(stored)
        growth = max(0, sum(len(page.body) for page in stored) - old - self._data.reusable_bytes)
        has_entries = any(page.kind == Kind.MAPS for page in stored)
        return old + growth <= disk.free - (disk.reserve // 2 if disk.full and growth and has_entries else 0)

    def _on_thread(self, job: Callable[[], object]) -> Steps:
        future = self._thread.submit(self._run, job)
        future.add_done_callback(lambda _: self._on_done())
        while not future.done():
            yield False
        if failure := future.result():
            raise failure

    def _run(self, job: Callable[[], object]) -> Error | None:
        """Returns a failure without its traceback, which would hold the pages."""
        try:
            with self.changing_files:
                job()
        except (sqlite3.Error, OSError) as error:
            return self._store.explain(error)
        except Error as error:
            return error.detached()
        return None

    def close(self) -> None:
        """Waits for the thread. A checkpoint may stop after any of its jobs."""
        self._thread.shutdown()
