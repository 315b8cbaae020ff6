"""A separate limit for stragglers: requests that later ones have long overtaken, such as cache misses or hung calls.

They would swamp a latency class's estimate and fill its places. Their limit cannot be probed, since that would stop the
whole class for as long as they take, so it falls only when they themselves get much slower.
"""

import math

from seawall.admission.concurrency.limit import CONGESTED_RATIO, FEWEST_SAMPLES, SIGMAS, Sample

LOWEST, HIGHEST = 16, 1000
TOLERANCE, RECOVERED_RATIO = 2, 1.5
"""The limit falls while the mean is over `TOLERANCE` baselines, and rises while it is under `RECOVERED_RATIO`."""
GROWTH, HEADROOM = 1.25, 1.5
"""A window multiplies the limit by `GROWTH`. From `HIGHEST` on, it stays `HEADROOM` times the number in flight."""


class Stragglers:
    """The limit on one latency class's stragglers. `value` is in requests."""

    def __init__(self) -> None:
        self.value: float = HIGHEST
        self._baseline = math.inf
        self._window, self._window_began = Sample(), 0.0

    def congested(self, seconds: float) -> bool:
        """Whether stragglers seem to be queueing, given that one has just taken `seconds`."""
        return self.value < HIGHEST or seconds > CONGESTED_RATIO * self._baseline

    def ended(self, now: float, seconds: float, in_flight: int) -> None:
        """Takes one straggler's response time, and adjusts the limit at the end of each window."""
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
        self._baseline = min(self._baseline, mean * (1 + SIGMAS * error))
        if mean > TOLERANCE * self._baseline * (1 + SIGMAS * error):
            self.value = max(LOWEST, min(self.value, window.count / passed * TOLERANCE * self._baseline))
        elif mean < RECOVERED_RATIO * self._baseline:
            self.value = max(
                self.value, min(HIGHEST, GROWTH * self.value), HEADROOM * in_flight * (self.value >= HIGHEST)
            )
