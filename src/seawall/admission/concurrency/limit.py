"""Estimates how many requests a service should have in flight, from how long they take. It enforces nothing.

By Little's law the limit is the throughput times the response time that is tolerated: half as much again as the
baseline, which is the response time with no queue. The baseline never rises on mere observation, which is how other
limits creep. It is measured by a probe, which lowers the limit until the response time stops falling.
"""

import math
from typing import NamedTuple

INITIAL, LOWEST, HIGHEST = 64, 2, 100_000
TOLERANCE, SLACK_S = 1.5, 0.025
GROWTH = 3
LEAST_WINDOW_S = 0.05
FEWEST_SAMPLES, MOST_SAMPLES, PRECISION = 8, 300, 0.1
PROBE_DEPTH = 0.65
PROBE_PAUSE = 12
"""Times as long as a probe takes."""


class Sample:
    __slots__ = ("count", "squares", "total")

    def __init__(self) -> None:
        self.count = 0
        self.total = self.squares = 0.0

    def add(self, seconds: float) -> None:
        self.count += 1
        self.total += seconds
        self.squares += seconds * seconds

    @property
    def mean(self) -> float:
        return max(1e-6, self.total / self.count)

    @property
    def spread(self) -> float:
        """The variance, over the square of the mean."""
        return max(0.0, self.squares / self.count / self.mean**2 - 1)


class Probe:
    """The next few requests, waited for to the end, since those that finish first are the quick ones."""

    __slots__ = ("above", "done", "open", "open_began", "rate", "size", "suspect", "usual")

    def __init__(self, size: int, above: float, rate: float, usual: float, suspect: bool = False) -> None:
        self.size, self.rate = size, rate
        self.above = above
        """The response time with more in flight. The search ends at a result that is not much less."""
        self.suspect = suspect
        """It asks only whether the baseline still holds."""
        self.usual = usual
        """The limit to go back to, if there turns out to have been no queue."""
        self.done = Sample()
        self.open, self.open_began = 0, 0.0


class Reading(NamedTuple):
    """What one window showed."""

    mean: float
    spread: float
    error: float
    """Of the mean, as a share of it."""
    busy: float
    """How many were in flight, on average."""
    rate: float
    pressed: bool

    @property
    def balance(self) -> float:
        """Well below 1 while requests pile up, when the quick ones are all that is seen."""
        return self.rate * self.mean / self.busy


class Limit:
    def __init__(self) -> None:
        self.value: float = INITIAL
        self.baseline = 0.0
        """0 until it is known."""
        self.in_flight = 0
        self.pressed = False
        """Set by whoever enforces the limit, when it holds a request back."""
        self.probe: Probe | None = Probe(FEWEST_SAMPLES, 0, 0, INITIAL)
        self._probe_at = self._counted_at = self._spread = self._recent = 0.0
        self._highest, self._flat_windows, self._mean_before = float(INITIAL), 1, math.inf
        self._new_window()

    def began(self, now: float) -> Probe | None:
        """The result goes to `ended`."""
        self.count(now, 1)
        probe = self.probe
        if probe and probe.open + probe.done.count < probe.size:
            probe.open += 1
            probe.open_began += now
            return probe
        return None

    def ended(self, now: float, began: float, probe: Probe | None, telling: bool = True) -> None:
        """One that is not `telling` says nothing of the service, as when it was cancelled."""
        self.count(now, -1)
        telling = telling and now >= began
        if probe:
            probe.open -= 1
            probe.open_began -= began
            if telling:
                probe.done.add(now - began)
        if self.probe:
            self._follow(self.probe, now)
        elif telling:
            window = self._window
            window.add(now - began)
            if (
                self._time >= LEAST_WINDOW_S
                and window.count >= FEWEST_SAMPLES
                and (self._time >= window.mean or not self.baseline)
            ):
                self._judge(now, window)

    def count(self, now: float, change: int) -> None:
        if self.in_flight and (passed := now - self._counted_at) > 0:
            self._time += passed
            self._area += passed * self.in_flight
        self._counted_at = now
        self.in_flight += change

    def forget(self) -> None:
        """The work is now of another kind. The next requests to end, which have queued least, give its baseline."""
        self.baseline, self._spread, self.probe = 0.0, 0.0, None
        self._new_window()

    def include(self, seconds: float) -> None:
        """Slower requests that were set apart are to be counted from now on, and make this the usual time."""
        self.baseline, self._recent = max(self.baseline, seconds), max(self._recent, seconds)

    def _new_window(self) -> None:
        self._window = Sample()
        self._time = self._area = 0.0
        self.pressed = False

    def _tolerated(self) -> float:
        return TOLERANCE * self.baseline + SLACK_S

    def _samples_needed(self, spread: float) -> int:
        return min(MOST_SAMPLES, max(FEWEST_SAMPLES, round(spread / PRECISION**2)))

    def _set(self, value: float) -> None:
        self.value = min(HIGHEST, max(LOWEST, value))

    def _judge(self, now: float, window: Sample) -> None:
        if not self.baseline:
            self.baseline, self._spread = window.mean, window.spread
            self._new_window()
            return
        mean, spread = window.mean, max(window.spread, self._spread)
        error = math.sqrt(spread / window.count)
        swollen = self._swollen(mean, error)
        if window.count < self._samples_needed(spread) and not swollen:
            return
        reading = Reading(mean, spread, error, self._area / self._time, window.count / self._time, self.pressed)
        if not swollen and mean < 1.2 * self.baseline:
            self._spread += (window.spread - self._spread) / 4  # a queue would hide the spread
        self._new_window()
        if baseline := self._baseline_shown(reading):
            self.baseline, swollen = baseline, False
        self._mean_before = mean
        self._recent += (mean - self._recent) / (10 if self._recent else 1)
        self._steer(now, reading, swollen)
        self._highest = max(self._highest, self.value)

    def _swollen(self, mean: float, error: float) -> bool:
        """A probe holds requests back, so below the limit it takes a clear change from the recent past to start one."""
        bar = 1.25 * self._tolerated()
        if not self.pressed:
            bar = max(bar, 2 * (self._recent or math.inf))
        return mean > bar * (1 + 3 * error) and (self.pressed or self.in_flight > INITIAL / 4)

    def _baseline_shown(self, reading: Reading) -> float | None:
        """A new baseline that needs no probe: there can have been no queue, or the work has become quicker."""
        if reading.busy < 1.2:
            return reading.mean * (1 + reading.error)
        # A surge brings its quick requests in first, so one window alone does not show that the work is quicker.
        slower = max(reading.mean, self._mean_before)
        if reading.balance > 0.8 and slower * (1 + 3 * reading.error) < self.baseline:
            return slower * (1 + reading.error)
        return None

    def _steer(self, now: float, reading: Reading, swollen: bool) -> None:
        """Raises the limit, lowers it, or starts a probe."""
        mean, spread, error, busy, rate, pressed = reading
        balance, tolerated = reading.balance, self._tolerated()
        flat = mean < 1.2 * self.baseline + SLACK_S / 5
        self._flat_windows = self._flat_windows + 1 if flat else min(0, self._flat_windows)
        # Requests that end in waves shake the rate that is counted, and a change of the limit the one that is inferred.
        low, high = sorted((rate, busy / mean if 0.7 < balance < 1.5 else rate))

        if swollen or (pressed and self.value < 0.7 * self._highest):
            # Either there is a queue, or the work has become slower. Only with less in flight can they be told apart.
            least = busy / 5 if balance < 0.7 or spread < 0.3 else PROBE_DEPTH * busy  # an erratic mean may mislead
            self._start_probe(min(max(high * tolerated, least), 0.8 * busy), mean, low, self.value, suspect=True)
        elif flat and self._flat_windows > 1 and balance > 0.8:
            self._set(max(self.value, low * tolerated, GROWTH * low * mean))
        elif pressed and not flat and balance > 0.7 and now >= self._probe_at:
            self._start_probe(PROBE_DEPTH * high * self.baseline, self.baseline, low, 0)
        elif mean < tolerated:
            self._set(max(self.value, low * tolerated))
        elif pressed and mean > tolerated * (1 + error):
            self._set(min(self.value, max(high * tolerated, self.value / 2)))

    def _start_probe(self, level: float, above: float, rate: float, usual: float, suspect: bool = False) -> None:
        self.value = max(1, round(level))
        self.probe, self.pressed = Probe(self._probe_size(self._spread), above, rate, usual, suspect), False

    def _probe_size(self, spread: float) -> int:
        return min(MOST_SAMPLES, max(int(self.value), min(self._samples_needed(spread), 8 * int(self.value))))

    def _follow(self, probe: Probe, now: float) -> None:
        done, idle = probe.done, bool(probe.above) and not (self.in_flight or self.pressed)
        calm = not self.pressed and self.in_flight < INITIAL / 2
        if done.count >= FEWEST_SAMPLES and done.spread > 0.3 and (probe.above or calm):
            probe.size = max(probe.size, self._probe_size(done.spread))
        ages = max(0.0, probe.open * now - probe.open_began)
        stragglers = done.count >= 0.85 * probe.size and ages > 4 * done.mean * probe.open
        if not done.count or not (idle or stragglers or done.count >= probe.size):
            return
        seconds = max(1e-6, (done.total + ages) / (done.count + probe.open))
        # To take the baseline too low would refuse what there is room for, so doubt counts upward.
        likely = seconds * (1 + math.sqrt(max(done.spread, self._spread) / done.count))
        if not probe.above:
            self.baseline, self._spread, value = seconds, done.spread, probe.usual
        elif idle:
            value = probe.usual or probe.rate * self._tolerated()
        elif probe.suspect and seconds <= min(1.2 * self._tolerated(), 0.85 * probe.above):
            self.baseline, self._flat_windows = min(self.baseline, likely), -1
            value = max(probe.rate, self.value / seconds) * self._tolerated()
        elif self.value > 1 and (probe.suspect or seconds < 0.82 * probe.above):
            level = min(self.value - 1, PROBE_DEPTH * self.value)
            self._start_probe(level, seconds, max(probe.rate, self.value / seconds), probe.usual * probe.suspect)
            return
        else:
            slower = bool(probe.usual) and seconds > self._tolerated()
            pause = PROBE_PAUSE if seconds < 1.3 * self.baseline else PROBE_PAUSE / 3  # a rise is checked sooner
            self._probe_at = now + pause * max(0.4, seconds * (1 + probe.size / self.value))
            self.baseline, self._flat_windows = likely, 1 if slower else -1
            self._spread += (done.spread - self._spread) / 2
            value = max(max(probe.rate, self.value / seconds) * self._tolerated(), probe.usual * slower)
        self._set(value)
        self.probe, self._highest = None, self.value
        self._new_window()
