"""The limit alone, fed chosen response times. Each expected value is worked out from the formulas in docs/gate.md."""

import heapq
import itertools

import pytest

from seawall.admission.concurrency.limit import Limit

BASELINE_S = 0.125
TOLERATED_S = 1.5 * BASELINE_S + 0.025
TICK_S = 1 / 256  # a power of two, so that sums of times are exact


class Load:
    """Starts requests at a steady rate, whatever the limit, so that each window's statistics are known."""

    def __init__(self):
        self.limit, self.now = Limit(), 1.0
        self._running, self._order = [], itertools.count()

    def tick(self, seconds, every=1, saturated=False):
        self.now += every * TICK_S
        while self._running and self._running[0][0] <= self.now:
            ends, _, began, probe = heapq.heappop(self._running)
            self.limit.saturated |= saturated
            self.limit.ended(ends, began, probe)
        heapq.heappush(self._running, (self.now + seconds, next(self._order), self.now, self.limit.began(self.now)))

    def run(self, ticks, seconds, every=1):
        for _ in range(ticks):
            self.tick(seconds, every)
        return self.limit


def batch(limit, now, count, seconds, sampled=True):
    """Requests that start together and end together, while the limit holds others back. Returns when they end."""
    for probe in [limit.began(now) for _ in range(count)]:
        limit.saturated = True
        limit.ended(now + seconds, now, probe, sampled)
    return now + seconds


def test_the_first_eight_requests_give_the_baseline_and_leave_the_limit_at_64():
    limit = Limit()
    now = batch(limit, 1, 7, BASELINE_S)
    assert (limit.value, limit.baseline) == (64, 0)
    batch(limit, now, 1, BASELINE_S)
    assert (limit.value, limit.baseline, limit.probe) == (64, BASELINE_S, None)


def test_requests_that_are_not_sampled_teach_nothing():
    limit = Limit()
    batch(limit, 1, 50, 9, sampled=False)
    assert (limit.value, limit.baseline, limit.in_flight) == (64, 0, 0)


@pytest.mark.parametrize(("seconds", "expected"), [(0.0625, 64), (0.125, 96), (0.5, 384)])
def test_with_no_queue_the_limit_is_three_times_those_in_flight_and_never_falls(seconds, expected):
    limit = Load().run(2000, seconds)
    assert (limit.value, limit.baseline) == (expected, seconds)


def test_a_queue_below_the_limit_raises_neither_the_baseline_nor_the_limit():
    load = Load()
    load.run(500, BASELINE_S)
    limit = load.run(5000, 1.5 * BASELINE_S)
    assert (limit.value, limit.baseline, limit.probe) == (96, BASELINE_S, None)


def test_quicker_work_lowers_the_baseline_with_no_probe():
    load = Load()
    load.run(500, BASELINE_S)
    limit = load.run(500, BASELINE_S / 2)
    assert limit.baseline == pytest.approx(BASELINE_S / 2, rel=0.01)  # it is rounded up by one standard error
    assert limit.probe is None


def test_requests_that_never_overlap_raise_the_baseline_with_no_probe():
    load = Load()
    load.run(50, BASELINE_S, every=256)
    limit = load.run(50, 4 * BASELINE_S, every=256)
    assert (limit.value, limit.baseline, limit.probe) == (64, 4 * BASELINE_S, None)


def congested():
    """64 in flight have taken a second, and the first 8 have ended: the limit has just begun to probe."""
    limit = Limit()
    batch(limit, batch(limit, 1, 8, BASELINE_S), 64, 1)
    return limit


def test_congestion_starts_a_probe_with_a_fifth_of_those_in_flight():
    limit = congested()
    assert (limit.value, limit.baseline) == (round(64 / 5), BASELINE_S) and limit.probe


def test_a_probe_that_removes_the_queue_sets_the_limit_by_littles_law():
    limit = congested()
    batch(limit, 3, 13, BASELINE_S)
    assert (limit.value, limit.baseline, limit.probe) == (13 / BASELINE_S * TOLERATED_S, BASELINE_S, None)


def test_a_probe_that_finds_slower_work_takes_a_new_baseline_and_restores_the_limit():
    limit = congested()
    now = batch(limit, 3, 13, 1)
    assert (limit.value, limit.baseline) == (round(0.65 * 13), BASELINE_S)
    batch(limit, now, 8, 1)
    assert (limit.value, limit.baseline, limit.probe) == (64, 1, None)


def test_a_probe_steps_down_for_as_long_as_the_response_time_falls():
    limit, now, steps = congested(), 3, []
    for seconds in (0.875, 0.625, 0.5, 0.5):
        steps.append(limit.value)
        now = batch(limit, now, limit.probe.size, seconds)
    assert steps == [13, 8, 5, 3]
    assert (limit.value, limit.baseline, limit.probe) == (13 / 0.875 * (1.5 * 0.5 + 0.025), 0.5, None)


def test_a_small_queue_at_the_limit_starts_a_routine_probe():
    load = Load()
    load.run(500, BASELINE_S)
    load.run(500, 1.5 * BASELINE_S)
    while not load.limit.probe:
        load.tick(1.5 * BASELINE_S, saturated=True)
    assert load.limit.value == round(0.65 * 256 * BASELINE_S)


def test_after_forget_the_next_window_gives_the_baseline():
    load = Load()
    load.run(500, BASELINE_S).forget()
    assert load.limit.baseline == 0
    assert (load.run(50, BASELINE_S).value, load.limit.baseline) == (96, BASELINE_S)
