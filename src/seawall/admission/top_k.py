"""Finds the heaviest names of the last minute in fixed memory, by the Misra-Gries algorithm. It reads no clock.

A count is never too high, and is too low by at most 2 / COUNTERS of the total weight.
"""

# mypyc: compile

import heapq
from collections import Counter, deque
from collections.abc import Hashable
from operator import itemgetter
from typing import Final, Generic, NamedTuple, TypeVar, final

K = TypeVar("K", bound=Hashable)

COUNTERS: Final = 2048
KEPT: Final = 512
"""How many names are kept from each period that has ended. One that is left out had under 1 / KEPT of its weight."""
PERIOD_S: Final = 5.0
PERIODS: Final = 12


class Weight(NamedTuple):
    """The weight of one name, or of all: its sum over the last minute, and its rate."""

    minute: int
    rate: float
    """Per second, over the last five to ten seconds."""


@final
class Hot(Generic[K]):
    """A top-k summary over a sliding minute. Call `tick` regularly, with the time in seconds."""

    def __init__(self, now: float) -> None:
        self._counts: dict[K, int] = {}
        self._total = self._earlier = 0
        self._began = now
        self._ended: deque[tuple[float, int, dict[K, int]]] = deque(maxlen=PERIODS - 1)

    @property
    def ever(self) -> int:
        """The total weight since it was made."""
        return self._earlier + self._total

    def add(self, name: K, weight: int) -> None:
        counts = self._counts
        counts[name] = counts.get(name, 0) + weight
        self._total += weight
        if len(counts) > COUNTERS:
            median = sorted(counts.values())[COUNTERS // 2]
            self._counts = {name: count - median for name, count in counts.items() if count > median}

    def add_nameless(self, weight: int) -> None:
        """Adds weight to the total, but to no name."""
        self._total += weight

    def tick(self, now: float) -> None:
        if now - self._began >= PERIOD_S:
            kept = dict(heapq.nlargest(KEPT, self._counts.items(), key=itemgetter(1)))
            self._earlier += self._total
            self._ended.append((self._began, self._total, kept))
            self._counts, self._total, self._began = {}, 0, now

    def report(self, now: float) -> tuple[Weight, dict[K, Weight]]:
        """Returns the weight of all names together, and that of each name that is tracked."""
        began, earlier_total, earlier = self._ended[-1] if self._ended else (self._began, 0, {})
        seconds, minute = max(now - began, 1.0), Counter(self._counts)
        for _, _, counts in self._ended:
            minute.update(counts)
        whole = Weight(self._total + sum(each[1] for each in self._ended), (self._total + earlier_total) / seconds)
        return whole, {
            name: Weight(count, (self._counts.get(name, 0) + earlier.get(name, 0)) / seconds)
            for name, count in minute.items()
        }
