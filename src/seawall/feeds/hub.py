"""What a node's feeds share: the budget, and the order in which their work is done.

Work is done in short slices, with a turn of the loop between them. Connections that keep up go first, so catching up
never starves them. Whatever is appended while they are being served goes out together on the next pass: batches grow by
themselves under load, with no timer.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Protocol

from seawall.events import State
from seawall.feeds.batch import Batch, Span
from seawall.feeds.budget import QUANTUM_BYTES, Budget
from seawall.feeds.faults import log_fault
from seawall.feeds.totals import Totals
from seawall.feeds.turns import Turns
from seawall.wire.resp.framing import LATE_AFTER_S

if TYPE_CHECKING:
    from seawall.feeds.broadcast import Broadcast
    from seawall.feeds.feed import Feed
    from seawall.feeds.link import Link
    from seawall.feeds.receiver import Receiver

TICK_S = 0.2
"""Seconds between calls of `Hub.tick`."""

LIVE_SLICE_US = 3000
BACKGROUND_SLICE_US = 1000
_TICKS_CACHED = 3
_CHECKS_PER_STEP = 200


class Observer(Protocol):
    def state_changed(self, receiver: Receiver, previous: State) -> None: ...

    def room_freed(self, feed: Feed) -> None:
        """The feed may have room for publishers again."""


class Hub:
    """Schedules the sending and checking for all of a node's feeds."""

    def __init__(
        self, limit: int, now: Callable[[], int], call_soon: Callable[[Callable[[], None]], object], observer: Observer
    ) -> None:
        self.budget = Budget(limit)
        self.totals = Totals()
        self.now = now
        self.observer = observer
        self.live: deque[Link | Broadcast] = deque()
        self.background: deque[Link] = deque()
        self.running = False
        self.spans: dict[tuple[Feed, int], Span] = {}
        """Spans that receivers at the same place can share, during this slice."""
        self.active: dict[Feed, None] = {}
        """The feeds that the next tick must check."""
        self.gated: set[Feed] = set()
        """The feeds whose publishers must ask for room."""
        self.stuck: dict[Link, None] = {}
        """The links whose sockets are full, the longest first."""
        self.source_lag_s = 0.0
        """How far the engine is behind with the maps' changes, expiries among them, if that makes watchers late."""
        self.caught_up_at = 0
        """When it last stopped being so. The events up to then were overdue when they came."""
        self._call_soon = call_soon
        self._owed: dict[Feed, None] = {}
        self._turns: dict[Feed, Turns] = {}  # of the maps that have snapshots under way
        self._admitting: dict[Turns, None] = {}
        self._left_in_pass = 0
        self._checks: Iterator[None] | None = None
        self._ticks = 0

    def start(self) -> None:
        if not self.running:
            self.running = True
            self._call_soon(self._run)

    def owe(self, feed: Feed, size: int) -> None:
        """A pass offers each receiver a quantum. Publishers who outrun that wait, or healthy receivers would lag."""
        feed.debt += size
        self._owed[feed] = None
        if feed.debt >= 2 * QUANTUM_BYTES:
            self.gated.add(feed)
        self.start()

    def release_writers(self, feed: Feed) -> None:
        if feed.debt < 2 * QUANTUM_BYTES:
            if not feed.blockers:
                self.gated.discard(feed)
            self.observer.room_freed(feed)

    def note_source_lag(self, lag_s: float, feeds: Iterable[Feed]) -> None:
        """Takes the engine's lag. When that starts to matter, the watchers of these feeds are told by the next tick."""
        was_late, self.source_lag_s = self.source_lag_s, lag_s if lag_s >= LATE_AFTER_S else 0.0
        if self.source_lag_s and not was_late:
            self.active.update((feed, None) for feed in feeds if feed.is_map)
        elif was_late and not self.source_lag_s:
            self.caught_up_at = self.now()

    def turns_of(self, feed: Feed) -> Turns:
        if feed not in self._turns:
            self._turns[feed] = Turns(feed)
        return self._turns[feed]

    def admit_soon(self, turns: Turns) -> None:
        self._admitting[turns] = None
        self.start()

    def tick(self) -> None:
        self._ticks += 1
        if self._ticks % _TICKS_CACHED == 0:
            for entry in self.budget.unused():
                if isinstance(entry, Batch) or self._ticks % (20 * _TICKS_CACHED) == 0:
                    self.budget.refund(entry)
                    entry.evict()
        for link in list(self.stuck):
            link.check_room(self.now())
        for feed, turns in list(self._turns.items()):
            turns.tick()
            if turns.idle:
                del self._turns[feed]
        if self.active and not self._checks:
            self._checks = self._check_feeds()
            self.start()

    def _run(self) -> None:
        try:
            self._serve_live()
            while self._admitting:
                self._admitting.popitem()[0].admit()
            self._serve_background()
        finally:
            self.spans.clear()
            self.running = False
            if self.live or self.background or self._owed or self._checks or self._admitting:
                self.start()

    def _serve_live(self) -> None:
        live, clock = self.live, self.now
        now = clock()
        deadline = now + LIVE_SLICE_US
        left = self._left_in_pass or len(live)
        try:
            while left and now < deadline:
                left -= 1
                live.popleft().step_live(now)
                now = clock()
        finally:
            self._left_in_pass = left
        if not left:
            self._end_pass()

    def _end_pass(self) -> None:
        owed, self._owed = self._owed, {}
        for feed in owed:
            feed.debt = max(0, feed.debt - QUANTUM_BYTES * 3 // 4) if self.live else 0
            if feed.debt:
                self._owed[feed] = None
            if feed in self.gated:
                self.release_writers(feed)

    def _serve_background(self) -> None:
        now = self.now()
        deadline = now if self.live else now + BACKGROUND_SLICE_US
        for _ in range(len(self.background)):
            self.background.popleft().step_background(now)
            if (now := self.now()) >= deadline:
                break
        deadline = now + BACKGROUND_SLICE_US
        while self._checks and self.now() < deadline:
            if next(self._checks, True):
                self._checks = None

    def _check_feeds(self) -> Iterator[None]:
        """Looks at each receiver that is not at rest. A feed whose receivers all are is left alone until it changes."""
        feeds, self.active = self.active, {}
        left, now = _CHECKS_PER_STEP, self.now()
        for feed in feeds:
            for receiver in list(feed.receivers):
                if not receiver.at_rest():
                    self.active[feed] = None
                    try:
                        receiver.check(now)
                    except Exception:
                        receiver.fail()
                if (left := left - 1) <= 0:
                    yield
                    left, now = _CHECKS_PER_STEP, self.now()
            try:
                feed.tidy(now)
            except Exception:
                log_fault("tidying a feed")
            if (left := left - 1) <= 0:
                yield
                left, now = _CHECKS_PER_STEP, self.now()
