from seawall.feeds.slowness import Sample, Slowness
from seawall.feeds.thresholds import Thresholds

CALM = Sample(0, 0, 0.0, 0.0, False, False)


def verdicts(*samples):
    slowness = Slowness(Thresholds(seconds=1, send_seconds=0.5, events=1000, size=1 << 20))
    return [slowness.judge(sample, tick * 200_000) for tick, sample in enumerate(samples, 1)]


def test_a_burst_that_is_absorbed_marks_nobody():
    burst = Sample(50_000, 50 << 20, 0.2, 0.15, True, False)
    assert not any(verdicts(*[CALM, burst, CALM] * 5))


def test_each_kind_of_lag_marks_a_receiver_on_its_second_sample_and_names_itself():
    for change, reason in [
        ({"lag_seconds": 1.5}, "it is 1.5 s behind"),
        ({"lag_events": 2000}, "it is 2,000 events behind"),
        ({"lag_bytes": 3 << 20}, "it is 3 MiB behind"),
    ]:
        assert verdicts(*[CALM._replace(**change)] * 2) == [None, reason]


def test_sends_that_grow_slower_mark_it_by_their_trend_and_one_slow_send_does_not():
    assert not any(verdicts(CALM, CALM._replace(lag_events=1, wait=1.2), *[CALM._replace(lag_events=1)] * 5))
    declining = verdicts(*[CALM._replace(lag_events=1, wait=n / 10) for n in range(9)])
    assert not any(declining[:7]) and declining[8] == "its socket is full: a send takes 0.7 s"
    assert "buffer is full" in verdicts(*[CALM._replace(lag_events=1, wait=2, buffer_full=True)] * 2)[1]


def test_it_is_cleared_only_after_a_second_well_under_the_threshold():
    behind, nearly = CALM._replace(lag_seconds=2), CALM._replace(lag_seconds=0.8)
    found = verdicts(behind, behind, *[nearly] * 20, *[CALM] * 6)
    assert found[2:] == [None] * 25 + [""]


def test_holding_publishers_for_long_marks_it():
    assert verdicts(*[CALM._replace(blocks_writers=True)] * 8)[-2:] == [None, "publishers are waiting for it"]
