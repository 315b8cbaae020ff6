"""One file of the commit log, or one that was made by copying runs out of others."""

# mypyc: compile

from typing import Final, final

from mypy_extensions import i64

from seawall.engine.embedded.log import NEVER, Log
from seawall.engine.embedded.segments.files import SUFFIX, Files
from seawall.engine.embedded.segments.index import IndexWriter, MemoryIndex, StoredIndex
from seawall.engine.embedded.segments.runs import ENTRY_BYTES, BlockReader, Run, size_at, stamp_at

_STEP_PAGES: Final = 32


def segment_name(start: int, generation: int) -> str:
    return f"{start:016x}-{generation:x}{SUFFIX}" if generation else f"{start:016x}{SUFFIX}"


@final
class Segment:
    """A file that is appended to, and is then *sealed*: its index is stored at its end, and it never changes again."""

    __slots__ = (
        "_files",
        "_sealing",
        "generation",
        "index",
        "live",
        "name",
        "newest",
        "oldest",
        "size",
        "start",
    )

    def __init__(self, files: Files, start: i64, generation: i64, newest: i64) -> None:
        self.start = start
        """The position of its first byte. A copy has the start of the first segment that it replaces."""
        self.generation = generation
        """0 for a segment of commits. A copy has a stamp here, which gives it a name of its own."""
        self.name = segment_name(start, generation)
        self.size: i64 = 0
        self.live: i64 = 0
        """At least the weight of its runs that some log still holds. Once that is 0, the segment is of no use."""
        self.oldest: i64 = NEVER
        """The lowest stamp of its runs."""
        self.newest = newest
        """No run of this segment, or of an earlier one, has a higher stamp."""
        self.index: MemoryIndex | StoredIndex = MemoryIndex()
        self._files = files
        self._sealing: IndexWriter | None = None

    @property
    def sealed(self) -> bool:
        return isinstance(self.index, StoredIndex)

    @property
    def sealed_size(self) -> i64:
        """About what `size` will be once the index is stored."""
        return self.size if self.sealed else self.size + self.index.count * ENTRY_BYTES

    def append(self, parts: list[bytes], entries: bytes) -> None:
        """Writes `parts` at the end, and indexes the runs in them. If the write fails, the index is as it was."""
        self._files.write(self.name, self.size, parts)
        size: i64 = 0
        for part in parts:
            size += len(part)
        self.took(size, entries)

    def took(self, size: i64, entries: bytes) -> None:
        """Notes that the file has `size` more bytes, with these runs in them."""
        self.size += size
        if not len(entries):
            return
        assert isinstance(self.index, MemoryIndex)
        self.index.add(entries)
        at: i64 = 0
        while at < len(entries):
            stamp = stamp_at(entries, at)
            self.oldest, self.newest = min(self.oldest, stamp), max(self.newest, stamp)
            self.live += size_at(entries, at)
            at += ENTRY_BYTES

    def seal_some(self) -> None:
        """Stores a part of the index. Call it until the segment is `sealed`. After a failure it begins again."""
        index = self.index
        assert isinstance(index, MemoryIndex)
        writer, self._sealing = self._sealing or IndexWriter(index, self.start + self.size), None
        at = self.size + writer.written
        self._files.write(self.name, at, [writer.take(_STEP_PAGES)])
        if writer.done:
            self.index = StoredIndex(self._files, self.name, self.start, self.size, index.count)
            self.size += writer.written
        else:
            self._sealing = writer

    def may_hold(self, log: Log) -> bool:
        """A test that reads nothing. If it fails, the segment has no event that the log holds."""
        return self.live > 0 and self.oldest <= log.newest and self.newest >= log.oldest

    def has_run(self, log: Log, after: i64) -> bool:
        """Whether it has any of the log's events after this number."""
        if not self.may_hold(log):
            return False
        index = self.index
        if isinstance(index, MemoryIndex):
            return index.has_run(log.slot, log.id, after)
        return len(index.runs(log.slot, log.id, after, 1)) > 0

    def runs(self, log: Log, after: i64, most: i64) -> list[Run]:
        """The first `most` of the log's runs in this segment that end after event `after`."""
        return self.index.runs(log.slot, log.id, after, most)

    def reader(self) -> BlockReader:
        return BlockReader(self._files, self.name, self.start)
