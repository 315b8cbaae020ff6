"""The queue in front of a limit, managed by waiting time (CoDel, with adaptive LIFO).

A burst is served in order. If the oldest request has waited longer than the target throughout a whole interval, the
queue is overloaded. The newest requests then go first, since their callers are still there, and the rest are refused
after `BRIEF_WAIT_S`.
"""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import filterfalse
from operator import attrgetter
from typing import Generic, Protocol, TypeVar

TARGET_S, INTERVAL_S, LONGEST_INTERVAL_S = 0.1, 1.0, 10.0
BRIEF_WAIT_S = 0.05
MAX_WAITING = 10_000
TARGET_RATIO, INTERVAL_RATIO = 0.5, 3
"""For a slow service, the target and the interval grow to these multiples of its response time."""
LONGEST_WAIT_INTERVALS, STALE_INTERVALS = 3, 2
"""No request waits past `LONGEST_WAIT_INTERVALS`. An overload ends if it goes unreviewed for `STALE_INTERVALS`."""
CALM_RATIO, CALM_INTERVALS = 3, 2
"""An overload ends after `CALM_INTERVALS` in a row in which `CALM_RATIO` requests went straight in for each refusal."""


class Waiting(Protocol):
    """What the queue needs to know of a request. One that is `gone` is skipped."""

    since: float
    background: bool
    gone: bool


W = TypeVar("W", bound=Waiting)


class Queue(Generic[W]):
    """Waiting requests, in two lines. A background request starts only when no usual one waits."""

    def __init__(self) -> None:
        self.overloaded = False
        self.unhindered = 0
        """How many requests started without waiting since the last review. The gate counts them."""
        self._usual: deque[W] = deque()
        self._background: deque[W] = deque()
        self._standing_since: float | None = None
        self._refused, self._calm, self._reviewed_at = 0, 0, 0.0

    def __len__(self) -> int:
        return len(self._usual) + len(self._background)

    def add(self, waiter: W) -> None:
        (self._background if waiter.background else self._usual).append(waiter)

    def move(self, which: Callable[[W], bool], to: "Queue[W]") -> None:
        """Moves the chosen waiters to another queue, keeping that in order of arrival."""
        for ours, theirs in ((self._usual, to._usual), (self._background, to._background)):  # noqa: SLF001
            if moving := list(filter(which, ours)):
                staying, joined = list(filterfalse(which, ours)), sorted([*theirs, *moving], key=attrgetter("since"))
                for line, waiters in ((ours, staying), (theirs, joined)):
                    line.clear()
                    line.extend(waiters)

    def pop(self) -> W | None:
        for line in (self._usual, self._background):
            while line:
                waiter = line.pop() if self.overloaded else line.popleft()
                if not waiter.gone:
                    return waiter
        self._standing_since = None
        return None

    def refuse(self, now: float, service: float) -> Iterator[W]:
        """Removes and yields the waiters to refuse. `service` is the usual response time, in seconds."""
        interval = min(LONGEST_INTERVAL_S, max(INTERVAL_S, INTERVAL_RATIO * service))
        self._judge(now, max(TARGET_S, TARGET_RATIO * service), interval)
        timeout_s = BRIEF_WAIT_S if self.overloaded else LONGEST_WAIT_INTERVALS * interval
        for line in (self._background, self._usual):
            while line and (line[0].gone or not 0 <= now - line[0].since < timeout_s or len(self) > MAX_WAITING):
                if not (waiter := line.popleft()).gone:
                    self._refused += 1
                    yield waiter

    def _judge(self, now: float, target: float, interval: float) -> None:
        """Enters or leaves the overloaded state."""
        if self.overloaded:
            # So short a timeout refuses a few even below capacity, so an overload can end before refusals do.
            if (passed := abs(now - self._reviewed_at)) >= interval:
                self._calm = 0 if CALM_RATIO * self._refused > self.unhindered else self._calm + 1
                self.overloaded = (
                    self._calm < CALM_INTERVALS and self._refused > 0 and passed < STALE_INTERVALS * interval
                )
                self._refused, self.unhindered, self._reviewed_at = 0, 0, now
            return
        oldest = min((line[0].since for line in (self._usual, self._background) if line), default=now)
        if now - oldest < target:
            self._standing_since = None
        elif self._standing_since is None:
            self._standing_since = now
        if len(self) > MAX_WAITING or (self._standing_since is not None and now - self._standing_since >= interval):
            self.overloaded, self._standing_since, self._calm = True, None, 0
            self._refused, self.unhindered, self._reviewed_at = 0, 0, now
