"""Gets disk space back from the segments.

A segment with no live run is garbage. One with few is copied: its live runs, and those of its neighbours, go into a new
segment that takes their place, so that one topic's unread messages do not keep everybody else's history on the disk.
Copying waits until the segments take twice their live weight. Most never get that far, because history is trimmed in
the order in which it was written.

Trimming lowers a segment's `live` at once, but forgetting a log does not, and nor does a restart. Once the segments
claim much more than the logs hold, they are *surveyed* in turn: each index is read, and its live runs are added up.
"""

# mypyc: compile

from typing import Final, final

from mypy_extensions import i64

from seawall.engine.clock import Clock
from seawall.engine.embedded.disk import Disk
from seawall.engine.embedded.logs import Logs
from seawall.engine.embedded.segments.commit_log import CommitLog, total_live, total_size
from seawall.engine.embedded.segments.index import StoredIndex
from seawall.engine.embedded.segments.runs import ENTRY_BYTES, BlockReader, BlockWriter, Run, unpack
from seawall.engine.embedded.segments.segment import Segment

SPARE_SEGMENTS: Final = 4
"""The segments may take this many segments' worth beyond twice their live weight."""
_SPARE_FILES: Final = 16
_STEP_RUNS: Final = 1024
_STEP_BYTES: Final = 1 << 20
_RETRY_AFTER_US: Final = 1_000_000


@final
class LiveRuns:
    """Goes through the runs of a sealed segment that some log still holds."""

    def __init__(self, segment: Segment, logs: Logs) -> None:
        index = segment.index
        assert isinstance(index, StoredIndex)
        self.segment, self._index, self._logs = segment, index, logs
        self.weight: i64 = 0
        """Of the runs taken so far."""
        self._page: i64 = 0
        self._at: i64 = 0

    @property
    def done(self) -> bool:
        return self._page == self._index.pages

    def take(self, most_bytes: i64) -> list[Run]:
        """Looks at a step's worth of entries, or stops once the live ones weigh `most_bytes`."""
        runs: list[Run] = []
        seen: i64 = 0
        enough = self.weight + most_bytes
        while not self.done and seen < _STEP_RUNS and self.weight < enough:
            page = self._index.page(self._page)
            seen += 1
            if self._at == len(page):
                self._page, self._at = self._page + 1, 0
                continue
            run = unpack(page, self._at)
            self._at += ENTRY_BYTES
            if self._logs.holds(run):
                runs.append(run)
                self.weight += run.size
        return runs


@final
class Copy:
    """Copies the live runs of some adjacent segments into a new one, which then replaces them."""

    def __init__(self, sources: list[Segment], generation: i64, logs: Logs, commit_log: CommitLog) -> None:
        self.sources, self._logs, self._commit_log = sources, logs, commit_log
        self.target = Segment(commit_log.files, sources[0].start, generation, sources[-1].newest)
        commit_log.files.create(self.target.name)
        self._blocks = BlockWriter()
        self._next: i64 = 1
        self._runs = LiveRuns(sources[0], logs)
        self._reader: BlockReader = sources[0].reader()

    def step(self) -> bool:
        """Returns whether there is more to do."""
        target = self.target
        if not self._runs.done:
            self._copy(self._runs.take(_STEP_BYTES))
        elif self._next < len(self.sources):
            source = self.sources[self._next]
            self._runs, self._reader, self._next = LiveRuns(source, self._logs), source.reader(), self._next + 1
        elif not target.sealed:
            target.seal_some()
        else:
            target.live = min(target.live, total_live(self.sources))
            self._commit_log.unsynced.append(target.name)
            self._commit_log.replace(self.sources, [target])
            return False
        return True

    def _copy(self, runs: list[Run]) -> None:
        """A damaged run is left out. Whoever reads the log then finds it missing, and reports the damage."""
        blocks = self._blocks
        blocks.begin(self.target.start, self.target.size)
        for run in runs:
            block = self._reader.block_of(run)
            if block is not None:
                blocks.copy(run, block)
        entries = blocks.finish()
        if entries:
            self.target.append(blocks.take_parts(), entries)


@final
class Compaction:
    """Decides which segments to drop, survey and copy, and does that in steps."""

    def __init__(self, clock: Clock, disk: Disk, logs: Logs, commit_log: CommitLog) -> None:
        self.behind = False
        """Whether commits should wait for `step`, because the segments take far more than they should."""
        self._clock, self._disk, self._logs, self._commit_log = clock, disk, logs, commit_log
        self._copy: Copy | None = None
        self._survey: LiveRuns | None = None
        self._surveyed: i64 = -1  # the start of the last segment that was
        self._failed_at: i64 = 0

    def step(self) -> bool:
        """Returns whether there is more to do."""
        self.behind = False
        if self._clock.now() - self._failed_at < _RETRY_AFTER_US:
            return False
        try:
            if self._copy is None and self._survey is None:
                self._plan()
            if self._survey is not None:
                self._go_on_surveying(self._survey)
            elif self._copy is None:
                return False
            elif not self._copy.step():
                self._copy = None
        except OSError:
            self._give_up()
            raise
        settled = self._settled()
        allowed = 2 * min(total_live(settled), self._logs.total) + SPARE_SEGMENTS * self._commit_log.segment_bytes
        self.behind = 4 * total_size(settled) > 5 * allowed
        return True

    def _give_up(self) -> None:
        if self._copy is not None:
            self._commit_log.files.close(self._copy.target.name)
            self._commit_log.files.remove(self._copy.target.name)
        self._copy, self._survey, self._failed_at = None, None, self._clock.now()

    def collect(self) -> None:
        """Makes garbage of the sealed segments that have no live run."""
        for segment in [each for each in self._commit_log.segments if not each.live and each.sealed]:
            if self._survey is not None and self._survey.segment is segment:
                self._survey = None
            if self._copy is None or segment not in self._copy.sources:
                self._commit_log.replace([segment], [])

    def _settled(self) -> list[Segment]:
        """The segments that a restart does not replay."""
        return [each for each in self._commit_log.segments if each.sealed and each.start < self._commit_log.replay_from]

    def _plan(self) -> None:
        self.collect()
        sealed = [segment for segment in self._commit_log.segments if segment.sealed]
        if total_live(sealed) > self._logs.total + self._logs.total // 8:
            later = [segment for segment in sealed if segment.start > self._surveyed]
            self._survey = LiveRuns((later or sealed)[0], self._logs)
            return
        sources = self._worth_copying(self._settled())
        if sources and 2 * total_live(sources) < self._disk.free:
            self._clock.stamp += 1
            self._copy = Copy(sources, self._clock.stamp, self._logs, self._commit_log)

    def _go_on_surveying(self, survey: LiveRuns) -> None:
        survey.take(1 << 40)
        if survey.done:
            # A run that was trimmed after it was counted is in the survey's sum, so that too may be an overestimate.
            survey.segment.live = min(survey.segment.live, survey.weight)
            self._survey, self._surveyed = None, survey.segment.start

    def _worth_copying(self, segments: list[Segment]) -> list[Segment]:
        """A copy takes no more bytes than its runs weigh, so each gets closer to the bounds tested here."""
        full, size, live = self._commit_log.segment_bytes, total_size(segments), total_live(segments)
        if size > (live + live // 8 if self._disk.low else 2 * live + SPARE_SEGMENTS * full):
            shares = [int(segment.live) / int(segment.size) for segment in segments]
            first = shares.index(min(shares))
            end = first + 1
        elif len(segments) > 4 * size // full + _SPARE_FILES:
            pairs = [total_size(segments[at : at + 2]) for at in range(len(segments) - 1)]
            first = pairs.index(min(pairs))
            end = first + 2
        else:
            return []
        live = total_live(segments[first:end])
        while first and _joins(segments[first - 1], live, full):
            first -= 1
            live += segments[first].live
        while end < len(segments) and _joins(segments[end], live, full):
            live += segments[end].live
            end += 1
        return segments[first:end]


def _joins(neighbour: Segment, live: int, full: i64) -> bool:
    """Whether a segment is sparse or small, and fits in a copy that has `live` bytes so far."""
    return live + neighbour.live <= full and (neighbour.size > 2 * neighbour.live or 8 * neighbour.size < full)
