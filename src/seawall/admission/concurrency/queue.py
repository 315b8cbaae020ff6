"""The requests that wait, judged by how long they wait (CoDel).

A burst is served in order. A queue that stands for a whole interval is overload: the newest then go first, since their
callers are still there, and the rest are refused after a moment.
"""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import filterfalse
from operator import attrgetter
from typing import Generic, Protocol, TypeVar

TARGET_S, INTERVAL_S, LONGEST_INTERVAL_S = 0.1, 1.0, 10.0
BRIEF_WAIT_S = 0.05
MAX_WAITING = 10_000


class Waiting(Protocol):
    since: float
    background: bool
    gone: bool


W = TypeVar("W", bound=Waiting)


class Queue(Generic[W]):
    def __init__(self) -> None:
        self.overloaded = False
        self.unhindered = 0
        """How many have lately gone in with no wait. Whoever lets them in counts them."""
        self._usual: deque[W] = deque()
        self._background: deque[W] = deque()
        self._standing_since: float | None = None
        self._refused, self._calm, self._reviewed_at = 0, 0, 0.0

    def __len__(self) -> int:
        return len(self._usual) + len(self._background)

    def add(self, waiter: W) -> None:
        (self._background if waiter.background else self._usual).append(waiter)

    def move(self, which: Callable[[W], bool], to: "Queue[W]") -> None:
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
        """Takes out those that are to wait no longer. `service` is about how long a request takes."""
        interval = min(LONGEST_INTERVAL_S, max(INTERVAL_S, 3 * service))
        self._judge(now, max(TARGET_S, service / 2), interval)
        timeout_s = BRIEF_WAIT_S if self.overloaded else 3 * interval
        for line in (self._background, self._usual):
            while line and (line[0].gone or not 0 <= now - line[0].since < timeout_s or len(self) > MAX_WAITING):
                if not (waiter := line.popleft()).gone:
                    self._refused += 1
                    yield waiter

    def _judge(self, now: float, target: float, interval: float) -> None:
        if self.overloaded:
            # Brief waits refuse a few even below capacity. There is room once many more find the way clear.
            if (passed := abs(now - self._reviewed_at)) >= interval:
                self._calm = 0 if 3 * self._refused > self.unhindered else self._calm + 1
                self.overloaded = self._calm < 2 and self._refused > 0 and passed < 2 * interval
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
