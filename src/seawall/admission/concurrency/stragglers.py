"""The requests that later ones have left far behind: a cache's misses, a slow tail, or calls that hang.

They would swamp a latency class's estimate and fill its places, so they have a limit of their own. It cannot be probed
for, as that would stop the whole latency class for as long as they take, and so it only answers to their getting much
slower.
"""

import math

from seawall.admission.concurrency.limit import FEWEST_SAMPLES, Sample

LOWEST, HIGHEST = 16, 1000
TOLERANCE = 2


class Stragglers:
    def __init__(self) -> None:
        self.value: float = HIGHEST
        self._baseline = math.inf
        self._window, self._window_began = Sample(), 0.0

    def swollen(self, seconds: float) -> bool:
        return self.value < HIGHEST or seconds > 1.25 * self._baseline

    def ended(self, now: float, seconds: float, in_flight: int) -> None:
        window = self._window
        if not window.count:
            self._window_began = now
        window.add(seconds)
        passed = now - self._window_began
        if window.count < FEWEST_SAMPLES or (passed < window.mean / 2 and self._baseline < math.inf):
            return
        self._window = Sample()
        mean, error = window.mean, math.sqrt(window.spread / window.count)
        if self._baseline == math.inf or in_flight < LOWEST / 2 or in_flight <= self.value <= LOWEST:
            self._baseline = mean * (1 + error)
        self._baseline = min(self._baseline, mean * (1 + 3 * error))
        if mean > TOLERANCE * self._baseline * (1 + 3 * error):
            self.value = max(LOWEST, min(self.value, window.count / passed * TOLERANCE * self._baseline))
        elif mean < 0.75 * TOLERANCE * self._baseline:
            self.value = max(self.value, min(HIGHEST, 1.25 * self.value), 1.5 * in_flight * (self.value >= HIGHEST))
