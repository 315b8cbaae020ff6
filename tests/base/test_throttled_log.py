import logging

from seawall.base.throttled_log import ThrottledLog


def test_lines_within_the_interval_are_counted_in_the_next(caplog):
    times = iter([0, 1, 9.9, 10, 25])
    log = ThrottledLog(logging.getLogger("test"), 10, lambda: next(times))
    for number in range(5):
        log.warning("trouble %d", number)
    assert caplog.messages == ["trouble 0", "trouble 3 (2 more like this since the last)", "trouble 4"]
