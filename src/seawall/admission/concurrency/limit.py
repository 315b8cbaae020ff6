"""Estimates how many requests a service should have in flight, from their response times. It enforces nothing.

The *baseline* is the response time with no queue, and the *tolerated* time is `TOLERANCE * baseline + SLACK_S`. By
Little's law, the limit is the throughput times the tolerated time. Slower responses under load never raise the
baseline, since that is how other adaptive limits creep upward. A *probe* measures it instead, by lowering the limit
until the response time stops falling.

    start
      |
      v         first requests end               congested, or a probe is due
    MEASURING ----------------------> STEERING --------------------------------> PROBING ---+
                                       |  ^  ^                                    |  ^      | not settled:
                              forget() |  |  +------------------------------------+  +------+ lower again
                                       v  |     settled, queue gone, or idle
                                    RELEARNING <----- forget(), from any other state too

    State       `probe`           `baseline`  What happens
    MEASURING   `reference_s` 0   0           The first requests give the baseline, at the initial limit.
    STEERING    None              known       Each window of samples raises, keeps or lowers the limit: `_steer`.
    PROBING     `reference_s` > 0 known       The limit is held low while a few requests are timed: `_end_probe`.
    RELEARNING  None              0           The next window gives the baseline, and the limit stays as it is.

docs/gate.md has the thresholds as a table.
"""

import math
from typing import NamedTuple

INITIAL, LOWEST, HIGHEST = 64, 2, 100_000
"""The limit, in requests. A probe may go down to 1."""
TOLERANCE, SLACK_S = 1.5, 0.025
SHORTEST_S = 1e-6
"""A mean response time is never below this, so it is safe to divide by."""

# Sampling

LEAST_WINDOW_S = 0.05
"""A window covers at least this much busy time, and at least its own mean response time."""
FEWEST_SAMPLES, MOST_SAMPLES, PRECISION = 8, 300, 0.1
"""Within these bounds, a window takes enough samples for a standard error of `PRECISION` times the mean."""
SIGMAS = 3
"""A difference is significant once it is this many standard errors."""
ERRATIC_SPREAD = 0.3
"""Response times are erratic above this `Sample.spread`."""
RECENT_WINDOWS, SPREAD_WINDOWS, SPREAD_PROBES = 10, 4, 2
"""Moving averages give a new result a weight of 1 / N: the response time, and its spread by window and by probe."""

# Reading a window

FLAT_RATIO, FLAT_SLACK_S = 1.2, SLACK_S / 5
"""A window is flat, and shows no queue, if its mean is under `FLAT_RATIO * baseline + FLAT_SLACK_S`."""
CONGESTED_RATIO, SURGE_RATIO = 1.25, 2
"""A window is congested if its mean is above `CONGESTED_RATIO` times the tolerated time.

If the limit held nothing back, the mean must also be above `SURGE_RATIO` times the recent mean.
"""
FEW_IN_FLIGHT, CALM_IN_FLIGHT = INITIAL / 4, INITIAL / 2
"""These apply while the limit holds nothing back.

Congestion needs more than `FEW_IN_FLIGHT`. Below `CALM_IN_FLIGHT`, the first measurement may take more samples.
"""
ALONE_IN_FLIGHT = 1.2
"""With fewer in flight on average, requests hardly overlap, so there was no queue."""
PILING_UP, STEADY, DRAINING = 0.7, 0.8, 1.5
"""`Reading.balance` is under `PILING_UP` as a queue grows, and over `DRAINING` as it empties.

It must be over `STEADY` for the limit to grow quickly, or for the baseline to fall with no probe.
"""

# Steering

GROWTH = 3
"""While windows are flat, the limit rises to this many times the number in flight."""
DEEPEST_CUT, SAGGED = 0.5, 0.7
"""One window keeps at least `DEEPEST_CUT` of the limit. Once that is under `SAGGED` of its peak, a probe starts."""

# Probing

PROBE_DEPTH = 0.65
"""Each step of a probe keeps this share of the requests in flight."""
DEEPEST_PROBE_DIVISOR, SHALLOWEST_PROBE = 5, 0.8
"""After congestion, a probe's first step keeps from a fifth up to `SHALLOWEST_PROBE` of the requests in flight."""
PROBE_ROUNDS = 8
"""A step times at most this many requests for each place under its limit."""
PROBE_QUORUM, PROBE_STRAGGLER_RATIO = 0.85, 4
"""A step ends early once `PROBE_QUORUM` of its requests have ended, if the rest are stragglers.

They are if their mean age is over `PROBE_STRAGGLER_RATIO` times the others' mean response time.
"""
RELIEVED_RATIO, RELIEVED_DROP = 1.2, 0.85
"""A probe has removed a queue if its mean is at most `RELIEVED_RATIO` times the tolerated time.

The mean must also have fallen to `RELIEVED_DROP` times what it was before this step.
"""
STILL_FALLING = 0.82
"""A probe takes another step while its mean is under this share of the mean before."""
PROBE_PAUSE, SHORTEST_PROBE_S = 12, 0.4
"""A routine probe waits `PROBE_PAUSE` times the length of the last step, taken as at least `SHORTEST_PROBE_S`."""
RISEN_RATIO, RISEN_PAUSE = 1.3, 4
"""If a probe raised the baseline by `RISEN_RATIO`, `RISEN_PAUSE` applies instead, so the rise is checked sooner."""


class Sample:
    """Running sums of response times, in seconds."""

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
        return max(SHORTEST_S, self.total / self.count)

    @property
    def spread(self) -> float:
        """The squared coefficient of variation: the variance over the square of the mean."""
        return max(0.0, self.squares / self.count / self.mean**2 - 1)


class Probe:
    """One step of a probe: it times the next `size` requests to begin.

    It waits for those very requests, because the first ones to end would be biased towards the quick.
    """

    __slots__ = ("done", "open", "open_began", "rate", "reference_s", "restore_to", "size", "verifying")

    def __init__(self, size: int, reference_s: float, rate: float, restore_to: float, verifying: bool = False) -> None:
        self.size, self.rate = size, rate
        self.reference_s = reference_s
        """The response time with more in flight, to compare this step with. It is 0 for the first measurement."""
        self.verifying = verifying
        """Whether congestion started the probe, to tell a queue from work that has become slower."""
        self.restore_to = restore_to
        """The limit to go back to if there turns out to have been no queue, or 0 for a routine probe."""
        self.done = Sample()
        self.open, self.open_began = 0, 0.0  # the count of those still in flight, and the sum of their start times


class Reading(NamedTuple):
    """The statistics of one window."""

    mean: float
    """The response time, in seconds."""
    spread: float
    error: float
    """The standard error of the mean, as a share of it."""
    busy: float
    """The average number in flight."""
    rate: float
    """Requests ended for each second in which any was in flight."""
    saturated: bool

    @property
    def balance(self) -> float:
        """About 1 in a steady state, by Little's law. It is lower while requests pile up and only quick ones end."""
        return self.rate * self.mean / self.busy


class Limit:
    """An adaptive concurrency limit. Call `began` and `ended` for each request, with the time in seconds."""

    def __init__(self) -> None:
        self.value: float = INITIAL
        self.baseline = 0.0
        """In seconds, or 0 until it is known."""
        self.in_flight = 0
        self.saturated = False
        """Whether the limit held a request back in this window or probe. Whoever enforces the limit sets this."""
        self.probe: Probe | None = Probe(FEWEST_SAMPLES, 0, 0, INITIAL)
        self._probe_at = self._counted_at = self._spread = self._recent_s = 0.0
        # Growth needs `_flat_windows` above 1. A probe that finds a queue sets it to -1, so that three are needed.
        self._peak, self._flat_windows, self._mean_before = float(INITIAL), 1, math.inf
        self._new_window()

    def began(self, now: float) -> Probe | None:
        """Returns the probe that times this request, if one does. Pass that on to `ended`."""
        self.count(now, 1)
        probe = self.probe
        if probe and probe.open + probe.done.count < probe.size:
            probe.open += 1
            probe.open_began += now
            return probe
        return None

    def ended(self, now: float, began: float, probe: Probe | None, sampled: bool = True) -> None:
        """Pass `sampled=False` if the response time says nothing about the service, as for a cancelled request."""
        self.count(now, -1)
        sampled = sampled and now >= began
        if probe:
            probe.open -= 1
            probe.open_began -= began
            if sampled:
                probe.done.add(now - began)
        if self.probe:
            self._check_probe(self.probe, now)
        elif sampled:
            window = self._window
            window.add(now - began)
            if (
                self._busy_s >= LEAST_WINDOW_S
                and window.count >= FEWEST_SAMPLES
                and (self._busy_s >= window.mean or not self.baseline)
            ):
                self._read_window(now, window)

    def count(self, now: float, change: int) -> None:
        """Changes the number in flight, and keeps its integral over time."""
        if self.in_flight and (passed := now - self._counted_at) > 0:
            self._busy_s += passed
            self._request_seconds += passed * self.in_flight
        self._counted_at = now
        self.in_flight += change

    def forget(self) -> None:
        """Drops the baseline, as the work has changed. The next requests to end have queued least, and give another."""
        self.baseline, self._spread, self.probe = 0.0, 0.0, None
        self._new_window()

    def include(self, seconds: float) -> None:
        """Raises the baseline to `seconds`, because requests that were stragglers will now be sampled with the rest."""
        self.baseline, self._recent_s = max(self.baseline, seconds), max(self._recent_s, seconds)

    def _new_window(self) -> None:
        self._window = Sample()
        self._busy_s = self._request_seconds = 0.0
        self.saturated = False

    def _tolerated(self) -> float:
        return TOLERANCE * self.baseline + SLACK_S

    def _samples_needed(self, spread: float) -> int:
        return min(MOST_SAMPLES, max(FEWEST_SAMPLES, round(spread / PRECISION**2)))

    def _set(self, value: float) -> None:
        self.value = min(HIGHEST, max(LOWEST, value))

    def _read_window(self, now: float, window: Sample) -> None:
        """Ends the window and acts on it, unless it needs more samples. Congestion is acted on at once."""
        if not self.baseline:
            self.baseline, self._spread = window.mean, window.spread
            self._new_window()
            return
        mean, spread = window.mean, max(window.spread, self._spread)
        error = math.sqrt(spread / window.count)
        congested = self._congested(mean, error)
        if window.count < self._samples_needed(spread) and not congested:
            return
        busy_s = self._busy_s
        reading = Reading(mean, spread, error, self._request_seconds / busy_s, window.count / busy_s, self.saturated)
        if not congested and mean < FLAT_RATIO * self.baseline:
            self._spread += (window.spread - self._spread) / SPREAD_WINDOWS  # a queue would hide the spread
        self._new_window()
        if baseline := self._baseline_shown(reading):
            self.baseline, congested = baseline, False
        self._mean_before = mean
        self._recent_s += (mean - self._recent_s) / (RECENT_WINDOWS if self._recent_s else 1)
        self._steer(now, reading, congested)
        self._peak = max(self._peak, self.value)

    def _congested(self, mean: float, error: float) -> bool:
        """A probe holds requests back, so below the limit it takes a clear change from the recent past to start one."""
        threshold_s = CONGESTED_RATIO * self._tolerated()
        if not self.saturated:
            threshold_s = max(threshold_s, SURGE_RATIO * (self._recent_s or math.inf))
        return mean > threshold_s * (1 + SIGMAS * error) and (self.saturated or self.in_flight > FEW_IN_FLIGHT)

    def _baseline_shown(self, reading: Reading) -> float | None:
        """A new baseline that needs no probe: there can have been no queue, or the work has become quicker."""
        if reading.busy < ALONE_IN_FLIGHT:
            return reading.mean * (1 + reading.error)
        # A surge brings its quick requests in first, so one window alone does not show that the work is quicker.
        slower = max(reading.mean, self._mean_before)
        if reading.balance > STEADY and slower * (1 + SIGMAS * reading.error) < self.baseline:
            return slower * (1 + reading.error)
        return None

    def _steer(self, now: float, reading: Reading, congested: bool) -> None:
        """Raises the limit, lowers it, or starts a probe."""
        mean, spread, error, busy, rate, saturated = reading
        balance, tolerated = reading.balance, self._tolerated()
        flat = mean < FLAT_RATIO * self.baseline + FLAT_SLACK_S
        self._flat_windows = self._flat_windows + 1 if flat else min(0, self._flat_windows)
        # Two estimates of the throughput. The counted one is noisy when requests end in waves, and the one from
        # Little's law when the limit has just changed.
        low, high = sorted((rate, busy / mean if PILING_UP < balance < DRAINING else rate))

        if congested or (saturated and self.value < SAGGED * self._peak):
            # Either there is a queue, or the work has become slower. Only with less in flight can they be told apart.
            # An erratic mean may mislead, so it justifies only a shallow probe.
            least = (
                busy / DEEPEST_PROBE_DIVISOR if balance < PILING_UP or spread < ERRATIC_SPREAD else PROBE_DEPTH * busy
            )
            level = min(max(high * tolerated, least), SHALLOWEST_PROBE * busy)
            self._start_probe(level, mean, low, self.value, verifying=True)
        elif flat and self._flat_windows > 1 and balance > STEADY:
            self._set(max(self.value, low * tolerated, GROWTH * low * mean))
        elif saturated and not flat and balance > PILING_UP and now >= self._probe_at:
            self._start_probe(PROBE_DEPTH * high * self.baseline, self.baseline, low, 0)
        elif mean < tolerated:
            self._set(max(self.value, low * tolerated))
        elif saturated and mean > tolerated * (1 + error):
            self._set(min(self.value, max(high * tolerated, DEEPEST_CUT * self.value)))

    def _start_probe(self, level: float, before_s: float, rate: float, restore: float, verifying: bool = False) -> None:
        self.value = max(1, round(level))
        self.probe, self.saturated = Probe(self._probe_size(self._spread), before_s, rate, restore, verifying), False

    def _probe_size(self, spread: float) -> int:
        places = int(self.value)
        return min(MOST_SAMPLES, max(places, min(self._samples_needed(spread), PROBE_ROUNDS * places)))

    def _check_probe(self, probe: Probe, now: float) -> None:
        """Ends the step once it has its samples, only stragglers remain, or the load has gone."""
        done, idle = probe.done, bool(probe.reference_s) and not (self.in_flight or self.saturated)
        calm = not self.saturated and self.in_flight < CALM_IN_FLIGHT
        if done.count >= FEWEST_SAMPLES and done.spread > ERRATIC_SPREAD and (probe.reference_s or calm):
            probe.size = max(probe.size, self._probe_size(done.spread))
        ages_s = max(0.0, probe.open * now - probe.open_began)
        stragglers = done.count >= PROBE_QUORUM * probe.size and ages_s > PROBE_STRAGGLER_RATIO * done.mean * probe.open
        if done.count and (idle or stragglers or done.count >= probe.size):
            self._end_probe(probe, now, max(SHORTEST_S, (done.total + ages_s) / (done.count + probe.open)), idle)

    def _end_probe(self, probe: Probe, now: float, mean: float, idle: bool) -> None:
        """Takes another step down, or sets the baseline and the limit from this step's mean response time."""
        done, rate, tolerated = probe.done, max(probe.rate, self.value / mean), self._tolerated()
        # Too low a baseline would refuse requests that there is room for, so it is rounded up by one standard error.
        likely = mean * (1 + math.sqrt(max(done.spread, self._spread) / done.count))
        if not probe.reference_s:  # the first measurement
            self.baseline, self._spread, value = mean, done.spread, probe.restore_to
        elif idle:
            value = probe.restore_to or probe.rate * tolerated
        elif probe.verifying and mean <= min(RELIEVED_RATIO * tolerated, RELIEVED_DROP * probe.reference_s):
            self.baseline, self._flat_windows = min(self.baseline, likely), -1  # it was a queue
            value = rate * self._tolerated()
        elif self.value > 1 and (probe.verifying or mean < STILL_FALLING * probe.reference_s):
            level = min(self.value - 1, PROBE_DEPTH * self.value)
            self._start_probe(level, mean, rate, probe.restore_to * probe.verifying)
            return
        else:  # the response time has stopped falling, so this is the baseline
            slower = bool(probe.restore_to) and mean > tolerated
            pause = PROBE_PAUSE if mean < RISEN_RATIO * self.baseline else RISEN_PAUSE
            self._probe_at = now + pause * max(SHORTEST_PROBE_S, mean * (1 + probe.size / self.value))
            self.baseline, self._flat_windows = likely, 1 if slower else -1
            self._spread += (done.spread - self._spread) / SPREAD_PROBES
            value = max(rate * self._tolerated(), probe.restore_to * slower)
        self._set(value)
        self.probe, self._peak = None, self.value
        self._new_window()
