"""Loads a data folder: the last checkpoint, and then the commits since.

Nothing in the folder is changed until all of it has been checked, so a damaged one is left as it was found.
"""

from pathlib import Path

import msgspec

from seawall.engine.clock import Clock
from seawall.engine.embedded.data_file import DataFile, Kind, Manifest, Reached, StoredSegment
from seawall.engine.embedded.integrity import SyncFile
from seawall.engine.embedded.journal import Journal
from seawall.engine.embedded.logs import Logs
from seawall.engine.embedded.segments.commit_log import CommitLog
from seawall.engine.embedded.segments.files import SUFFIX, DiskFiles
from seawall.engine.embedded.segments.index import StoredIndex
from seawall.engine.embedded.segments.segment import Segment
from seawall.engine.embedded.store import Store
from seawall.errors import StorageError


def recover(store: Store, clock: Clock, commit_log: CommitLog, logs: Logs, journal: Journal) -> None:
    """Fills the empty `commit_log`, `logs` and parts of `journal`, and records that the folder was opened."""
    data, files = store.data, store.files
    if data is None or not isinstance(files, DiskFiles):
        files.create(commit_log.active.name)
        return
    manifest = _load_pages(store, data, clock, journal)
    logs.forgotten_through = manifest.forgotten_through
    commit_log.segments = [_sealed_segment(store, files, stored) for stored in manifest.segments]
    sync_file = SyncFile(files.folder)
    synced = sync_file.read()
    _replay(store, files, commit_log, journal, manifest.replay_from, max(synced, data.reached.position))
    last = files.folder / commit_log.active.name
    if commit_log.end < data.reached.position:
        raise store.damaged("commits that the data file depends on are lost", last)
    if commit_log.end < synced:
        raise StorageError(
            f"{last} is damaged or cut short, and writes that were synced are lost: restore the folder from a backup, "
            f"or delete {sync_file.path} to accept the loss and start without them"
        )
    journal.maps.finish_loading()
    logs.finish_loading()
    journal.cursors.finish_loading()

    _tidy(files, commit_log)
    clock.resume()
    store.openings.begin(clock.stamp)
    with data.transaction():  # positions carry this opening's name, so it must be on the disk before any is given out
        data.write([store.openings.page()], Reached(0, clock.stamp, clock.version))


def _load_pages(store: Store, data: DataFile, clock: Clock, journal: Journal) -> Manifest:
    loaders = {
        Kind.MAPS: journal.maps.load_page,
        Kind.TOPICS: journal.topics.load_page,
        Kind.CURSORS: journal.cursors.load_page,
    }
    others = {}
    for page in data.read():
        if page.kind in loaders:
            loaders[page.kind](page.number, page.body)
        else:
            others[page.kind] = page.body
    clock.saw(data.reached.stamp, data.reached.version)
    journal.maps.replay(others.get(Kind.RECEIPTS, b""), max(clock.now(), clock.stamp))
    if Kind.OPENINGS in others:
        store.openings.load(others[Kind.OPENINGS])
    return msgspec.msgpack.decode(others[Kind.MANIFEST], type=Manifest)


def _sealed_segment(store: Store, files: DiskFiles, stored: StoredSegment) -> Segment:
    """Its content is checked as it is read."""
    segment = Segment(files, stored.start, stored.generation, stored.newest)
    segment.size, segment.live, segment.oldest = stored.size, stored.live, stored.oldest
    segment.index = StoredIndex(files, segment.name, stored.start, stored.index_at, stored.runs)
    if _present(store, files.folder / segment.name).stat().st_size < stored.size:
        raise store.damaged("it is cut short", files.folder / segment.name)
    return segment


def _present(store: Store, path: Path) -> Path:
    if not path.exists():
        raise store.damaged(f"{path.name} is missing", path.parent)
    return path


def _replay(store: Store, files: DiskFiles, log: CommitLog, journal: Journal, start: int, synced: int) -> None:
    """A segment is named for the position at which the one before it ends. The log ends where that chain does."""
    starts = {int(name.removesuffix(SUFFIX), 16) for name in files.names() if "-" not in name}
    log.end = log.replay_from = start
    log.active = Segment(files, start, 0, log.segments[-1].newest if log.segments else 0)
    log.segments.append(log.active)
    while True:
        journal.replay(_present(store, files.folder / log.active.name).read_bytes(), synced)
        if log.end == log.active.start or log.end not in starts:
            return
        log.go_on_in(Segment(files, log.end, 0, log.active.newest))


def _tidy(files: DiskFiles, log: CommitLog) -> None:
    """Removes a torn tail and the files that nothing needs, and syncs the rest, which a killed node may not have."""
    files.truncate(log.active.name, log.active.size)
    for name in set(files.names()).difference(segment.name for segment in log.segments):
        files.remove(name)
    for name in (*log.unsynced, log.active.name):
        files.sync(name)
    log.unsynced.clear()
    files.sync_names()
