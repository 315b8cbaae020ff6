"""The segments, in order. Commits are appended to the last, and a position is a count of the bytes of all commits."""

# mypyc: compile

from typing import Final, final

from mypy_extensions import i64

from seawall.engine.embedded.segments.files import NO_DESCRIPTOR, Files
from seawall.engine.embedded.segments.segment import Segment

_MAX_UNSEALED: Final = 3


@final
class CommitLog:
    """Holds the segments that may have live runs, and those that wait to be deleted. Sizes are in bytes."""

    def __init__(self, files: Files) -> None:
        self.files = files
        self.active = Segment(files, 0, 0, 0)
        self.segments = [self.active]
        """Every log's runs lie in these in the order of their numbers."""
        self.end: i64 = 0
        """The position after the last commit."""
        self.replay_from: i64 = 0
        """The last checkpoint's position. A restart replays the segments from here on, so they must stay."""
        self.segment_bytes: i64 = 1 << 20
        """The size at which the active segment is closed."""
        self.unsealed: list[Segment] = []
        """The closed segments whose indexes are still to be stored."""
        self.garbage: list[Segment] = []
        """Segments that nothing reads. Their files go once the data file no longer needs them."""
        self.unsynced: list[str] = []
        """The names of the files, other than the active one, that have changed. The syncer takes from the front."""
        self.failure: OSError | None = None
        """Set once it is unknown what the files hold, as after a failed fsync. No later write can be trusted."""

    @property
    def due(self) -> bool:
        return self.active.sealed_size >= self.segment_bytes

    @property
    def behind(self) -> bool:
        """Whether commits should wait for `step`, because too many indexes are in memory."""
        return len(self.unsealed) > _MAX_UNSEALED

    def append(self, frame: list[bytes], entries: bytes) -> None:
        """Adds a commit, or raises `OSError` and leaves none of it."""
        active = self.active
        try:
            active.append(frame, entries)
        except OSError as error:
            if error.errno not in NO_DESCRIPTOR:
                self._cut_off(active)
            raise
        self.end = active.start + active.size

    def _cut_off(self, segment: Segment) -> None:
        try:
            self.files.truncate(segment.name, segment.size)
        except OSError as error:
            self.failure = error

    def close_active(self) -> None:
        """Begins a new segment at `end`, unless the active one is empty."""
        if self.active.size:
            following = Segment(self.files, self.end, 0, self.active.newest)
            self.files.create(following.name)
            self.go_on_in(following)

    def go_on_in(self, following: Segment) -> None:
        self.unsealed.append(self.active)
        self.unsynced.append(self.active.name)  # first, so that the syncer's thread cannot miss it
        self.active = following
        self.segments.append(following)

    def step(self) -> bool:
        """Closes the active segment if it is full, and stores part of an index. Returns whether there is more."""
        if self.due:
            self.close_active()
        if self.unsealed:
            segment = self.unsealed[0]
            segment.seal_some()
            if segment.sealed:
                self.unsynced.append(self.unsealed.pop(0).name)
        return len(self.unsealed) > 0

    def replace(self, old: list[Segment], new: list[Segment]) -> None:
        """Puts `new` in the place of some adjacent segments, which become garbage."""
        first = self.segments.index(old[0])
        self.segments[first : first + len(old)] = new
        for segment in old:
            self.files.close(segment.name)
        self.garbage += old

    def first_since(self, stamp: i64) -> i64:
        """The place in `segments` of the first that may have a run with this stamp or a later one."""
        low: i64 = 0
        high: i64 = len(self.segments)
        while low < high:
            middle = (low + high) >> 1
            if self.segments[middle].newest < stamp:
                low = middle + 1
            else:
                high = middle
        return low

    def size(self) -> int:
        """What all the files take."""
        return total_size(self.segments) + total_size(self.garbage)


def total_size(segments: list[Segment]) -> int:
    return sum(segment.size for segment in segments)


def total_live(segments: list[Segment]) -> int:
    return sum(segment.live for segment in segments)
