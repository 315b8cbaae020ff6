"""Keeps the logs within their bounds, and forgets idle ones.

A log keeps its history, by age and bytes. Beyond that it keeps what a lagging receiver pins, up to the spool's age, and
what a stored cursor pins. All logs also share one cap, which `Eviction` enforces.

Trimming moves a log's start, and writes nothing. Logs are visited in the order of their slots, which is the order of
the segments' indexes, so a pass over many logs reads each page of an index once.
"""

# mypyc: compile

from collections.abc import Callable
from functools import partial
from typing import Final, final

from mypy_extensions import i64

from seawall.engine.clock import Clock
from seawall.engine.embedded.cursors import Cursors
from seawall.engine.embedded.log import NEVER, Log
from seawall.engine.embedded.logs import Logs
from seawall.engine.embedded.segments.commit_log import CommitLog
from seawall.engine.embedded.segments.runs import Run
from seawall.engine.room import LogBounds

STEP_WORK: Final = 2000
"""How many logs and runs one step looks at."""
_SECOND_US: Final = 1_000_000
_US_BETWEEN_VISITS: Final = 20  # for each log, so that visiting very many takes a small share of the time
_FEW_LOGS: Final = 100


@final
class Cut:
    """Says which of a log's oldest runs may go."""

    __slots__ = ("horizon", "offset", "pin", "pin_horizon", "through")

    def __init__(self, horizon: i64, offset: i64, through: i64, pin: i64, pin_horizon: i64) -> None:
        self.horizon, self.offset = horizon, offset
        """A run is due if its stamp is at most `horizon`, or if it begins before `offset`."""
        self.through = through
        """No event after this number may go."""
        self.pin, self.pin_horizon = pin, pin_horizon
        """An event after `pin` may go only if its stamp is at most `pin_horizon`."""

    def due(self, log: Log, stamp: i64) -> bool:
        return stamp <= self.horizon or log.start_offset < self.offset

    def allows(self, run: Run) -> bool:
        return run.last <= self.through and (run.last <= self.pin or run.stamp <= self.pin_horizon)


@final
class Retention:
    """Trims and forgets logs, in small steps."""

    def __init__(
        self,
        clock: Clock,
        logs: Logs,
        commit_log: CommitLog,
        cursors: Cursors,
        bounds: LogBounds,
        commit: Callable[[Callable[[], object]], object],
        on_trim: Callable[[Log], object],
    ) -> None:
        """`commit` runs changes as one transaction, and raises the reason if that fails."""
        self._clock, self._logs, self._commit_log, self._cursors = clock, logs, commit_log, cursors
        self._commit, self._on_trim = commit, on_trim
        self._history_bytes: i64 = min(bounds.history_bytes, NEVER)
        self._history_age: i64 = int(min(bounds.history_age * _SECOND_US, NEVER))
        self._spool_age: i64 = int(min(bounds.spool_age * _SECOND_US, NEVER))
        self._work: i64 = 0  # what is left of this step's

        self._started: i64 = 0  # when the first visit was made. No log has been idle for longer
        self._next_round: i64 = 0
        self._visiting: i64 = 0  # the next slot of this round of visits
        self._next_oversized: i64 = 0

        # A pass of `evict_history`: the next slot, or -1 between passes; the newest stamp that it takes; the weight
        # that it aims at and has freed; and the oldest stamp that it has left.
        self._evicting: i64 = -1
        self._horizon: i64 = 0
        self._aim: i64 = 0
        self._freed: i64 = 0
        self._oldest_left: i64 = NEVER

    def step(self) -> bool:
        """Does one step of the trimming and forgetting that the bounds ask for. Returns whether there is more."""
        now = self._clock.now()
        self._work = STEP_WORK
        self._trim_oversized(now)
        if now >= self._next_round:
            self._visit(now)
        return self._work <= 0

    def _trim_oversized(self, now: i64) -> None:
        oversized = self._logs.oversized
        while self._work > 0 and oversized.count:
            slot = oversized.first_from(self._next_oversized)
            self._next_oversized = slot + 1
            if slot >= 0:
                self._trim_to_bounds(self._logs.at(slot), now)
                if self._work > 0:
                    oversized.discard(slot)

    def _visit(self, now: i64) -> None:
        """Goes on with a round of all the logs, which finds what time alone has made due."""
        logs, slot = self._logs, self._visiting
        self._started = self._started or now
        unwanted: list[Log] = []
        while self._work > 0 and slot < len(logs.slots):
            log = logs.slots[slot]
            self._work -= 1
            if log is not None:
                if log.start < log.head and (log.oldest <= now - self._history_age or log.size > self._history_bytes):
                    self._trim_to_bounds(log, now)
                    if self._work <= 0:
                        break
                if log.has_cursors:
                    logs.touch(log)  # one of them may have expired
                if log.start == log.head and log.idle and now - max(log.used, self._started) >= self._history_age:
                    unwanted.append(log)
            slot += 1
        visited_from, self._visiting = self._visiting, slot  # if the commit fails, these logs wait for the next round
        if unwanted and not self.forget(unwanted):
            self._visiting, self._work = visited_from, 0
        elif slot == len(logs.slots):
            often = max(min(self._history_age, _SECOND_US), self._history_age // 60)
            self._visiting, self._next_round = 0, now + max(min(often, 60 * _SECOND_US), slot * _US_BETWEEN_VISITS)

    def _trim_to_bounds(self, log: Log, now: i64) -> None:
        offset = log.head_offset - self._history_bytes
        self._trim(log, Cut(now - self._history_age, offset, self._stored(log), log.pin, now - self._spool_age))

    def _stored(self, log: Log) -> i64:
        return self._cursors.lowest(log) if log.has_cursors else NEVER

    def forget(self, idle: list[Log]) -> bool:
        """Forgets logs, and whatever they hold. Returns false if some must wait for another call.

        Forgetting a topic's messages casts doubt on position 0 of every topic that is not saved: see `History.locate`.
        So those are saved first.
        """
        logs = self._logs
        saved: list[Log] = []
        for log in idle:
            if log.saved:
                saved.append(log)
            elif logs.alive(log):
                logs.remove(log)
        if not saved:
            return True
        unsaved = logs.unsaved.first(STEP_WORK + 1) if any(log.head for log in saved) else []
        ready = len(unsaved) <= STEP_WORK
        self._commit(partial(self._save_and_forget, unsaved, saved if ready else []))
        return ready

    def _save_and_forget(self, slots: list[int], topics: list[Log]) -> None:
        for slot in slots:
            self._logs.save(self._logs.at(slot))
        self._logs.forgetting.extend(topics)

    def evict_history(self, wanted: i64, least_pass: i64) -> int:
        """Trims up to a step's worth of the oldest events that nobody waits for. Returns how many it trimmed.

        A pass takes from every log the events up to one stamp, so the oldest segments are emptied whole. That stamp is
        chosen for the pass to free `least_pass` bytes or more. A log with nothing more to take leaves `with_history`.
        """
        logs, events = self._logs, 0
        self._work = STEP_WORK
        while wanted > 0 and self._work > 0 and logs.with_history.count:
            if self._evicting < 0:
                self._begin_pass(max(wanted, least_pass))
            slot = self._evicting = logs.with_history.first_from(self._evicting)
            if slot < 0:
                continue
            log = logs.at(slot)
            start, size = log.start, log.size
            held = self._trim(log, Cut(self._horizon, 0, min(log.pin, self._stored(log)), NEVER, 0), wanted)
            events += log.start - start
            wanted -= size - log.size
            self._freed += size - log.size
            if held or log.start == log.head:
                logs.with_history.discard(slot)
            elif log.oldest > self._horizon:
                self._oldest_left = min(self._oldest_left, log.oldest)
                self._evicting += 1
        return events

    def _begin_pass(self, weight: i64) -> None:
        """If the last pass found mostly events that are waited for, this one reaches twice as far."""
        self._aim = min(max(weight, 2 * self._aim), NEVER) if 2 * self._freed < min(self._aim, weight) else weight
        since = 0 if self._oldest_left == NEVER else self._oldest_left
        self._evicting, self._freed, self._oldest_left = 0, 0, NEVER
        self._horizon = self._clock.stamp
        left = self._aim
        for segment in self._commit_log.segments[self._commit_log.first_since(since) :]:
            if segment.live >= left:
                begins = max(since, segment.oldest)
                self._horizon = begins + int(int(segment.newest - begins) * (int(left) / int(segment.live)))
                return
            left -= segment.live

    def largest(self) -> Log:
        """The largest log, or among very many one that is at least half as large."""
        logs, rank = self._logs, 63
        while not logs.by_rank[rank].count:
            rank -= 1
        largest = logs.at(logs.by_rank[rank].first_from(0))
        if logs.by_rank[rank].count < _FEW_LOGS:
            for slot in logs.by_rank[rank].first(_FEW_LOGS):
                if logs.at(slot).size > largest.size:
                    largest = logs.at(slot)
        return largest

    def evict_spool(self, log: Log, wanted: i64) -> int:
        """Trims up to a step's worth of a log's oldest events, whoever waits for them. Returns how many."""
        start, self._work = log.start, STEP_WORK
        self._trim(log, Cut(0, log.start_offset + wanted, NEVER, NEVER, 0))
        return log.start - start

    def _trim(self, log: Log, cut: Cut, wanted: i64 = NEVER) -> bool:
        """Trims whole runs, until it has freed `wanted` bytes or the step's work is done.

        Returns whether it stopped at a run that a receiver waits for.
        """
        self._work -= 1
        if cut.through <= log.start:
            return True
        if not cut.due(log, log.oldest):
            return False
        offset = log.start_offset
        try:
            return self._walk(log, cut, offset + wanted)
        finally:
            if log.start_offset > offset:
                self._logs.resized(log, offset - log.start_offset)
                self._logs.mark_dirty(log)
                if log.followed or log.pin != NEVER:
                    self._on_trim(log)

    def _walk(self, log: Log, cut: Cut, enough: i64) -> bool:
        segments = self._commit_log.segments
        place = self._commit_log.first_since(log.oldest)
        most: i64 = 8
        while log.start < log.head and place < len(segments):
            segment = segments[place]
            if segment.may_hold(log):
                if not cut.due(log, segment.oldest):
                    log.oldest = max(log.oldest, segment.oldest)
                    return False
                runs = segment.runs(log, log.start, most)
                self._work -= 1 + len(runs)
                for run in runs:
                    log.oldest = run.stamp
                    if not cut.due(log, run.stamp) or log.start_offset >= enough:
                        return False
                    if not cut.allows(run):
                        return True
                    _move_start(log, run)
                    segment.live -= run.size
                if runs and self._work <= 0:
                    return False
                if len(runs) == most:
                    most = min(8 * most, STEP_WORK)
                    continue
            place += 1
        if log.start < log.head:  # damage has hidden the last runs, so only the head is a place to cut at
            rest = Run(log.slot, 0, log.head, 0, log.head_offset, log.newest)
            log.oldest = rest.stamp
            if not cut.due(log, rest.stamp):
                return False
            if not cut.allows(rest):
                return True
            _move_start(log, rest)
        return False


def _move_start(log: Log, past: Run) -> None:
    log.start, log.start_offset, log.start_stamp = past.last, past.end_offset, past.stamp
