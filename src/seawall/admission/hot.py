"""Finds the few names that take most of the requests, from a sample and in fixed memory (Misra and Gries)."""

import random
from collections.abc import Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)

COUNTERS = 256
PERIOD = 5.0
SAMPLES_A_SECOND = 1000
HOT_SHARE, HOT_RATE = 0.05, 10.0


class Hot(Generic[K]):
    def __init__(self, now: float, rng: random.Random) -> None:
        self.countdown = 1
        """The caller takes one off for each request, and calls `sample` with the one that brings it to 0."""
        self._rng = rng
        self._stride = self._weight = 1
        self._counts: dict[K, int] = {}
        self._earlier: dict[K, int] = {}
        self._total = self._earlier_total = self._samples = 0
        self._began = self._earlier_began = self._paced_at = now

    def sample(self, name: K | None, now: float) -> None:
        self._roll(now)
        counts, weight = self._counts, self._weight
        self._total += weight
        if name is not None:
            counts[name] = counts.get(name, 0) + weight
        if len(counts) > COUNTERS:
            median = sorted(counts.values())[COUNTERS // 2]
            self._counts = {name: count - median for name, count in counts.items() if count > median}
        self._samples += 1
        if self._samples >= SAMPLES_A_SECOND // 10 or now - self._paced_at > 1:
            rate = self._samples * self._stride / max(now - self._paced_at, 1e-3)
            self._stride, self._samples, self._paced_at = max(1, min(1000, int(rate / SAMPLES_A_SECOND))), 0, now
        self._weight = self._rng.randint(1, 2 * self._stride - 1)  # a fixed stride would fall in step with a pattern
        self.countdown += self._weight

    def report(self, now: float) -> list[tuple[K, float, float]]:
        """Each hot name with its requests a second and its share of all, over the last five to ten seconds."""
        self._roll(now)
        seconds, total = max(now - self._earlier_began, 1.0), self._total + self._earlier_total
        counts = {name: self._counts.get(name, 0) + self._earlier.get(name, 0) for name in self._counts | self._earlier}
        found = [(name, count / seconds, count / total) for name, count in counts.items()]
        return sorted((each for each in found if each[1] >= HOT_RATE and each[2] >= HOT_SHARE), key=lambda e: -e[1])

    def _roll(self, now: float) -> None:
        if 0 <= (age := now - self._began) < PERIOD:
            return
        recent = 0 <= age < 2 * PERIOD
        self._earlier, self._earlier_total = (self._counts, self._total) if recent else ({}, 0)
        self._earlier_began = self._began if recent else now
        self._counts, self._total, self._began = {}, 0, now
