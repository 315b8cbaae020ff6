"""A receiver moves between its states as `TRANSITIONS` says, and in no other way."""

from typing import get_args
from unittest.mock import Mock

import pytest

from seawall.base.names import TOPICS
from seawall.base.records import Record
from seawall.events import State
from seawall.feeds.batch import Cursor
from seawall.feeds.feed import Feed
from seawall.feeds.health import TRANSITIONS, Trigger
from seawall.feeds.hub import Hub
from seawall.feeds.link import Link, NoOutlet
from seawall.feeds.options import EffectiveOptions
from seawall.feeds.receiver import Receiver
from seawall.feeds.window import Window
from seawall.wire.resp.framing import NativeFraming, RedisFraming

WAY_TO = {"live": "catch up", "slow": "fall behind", "paused": "pause", "gone": "close"}


def receiver_in(state):
    hub = Hub(1 << 20, lambda: 100, Mock(), Mock())
    feed = Feed(hub, Mock(), (TOPICS, b"t"), Cursor(0, 0, 0), Cursor(0, 0, 0))
    link = Link(hub, NoOutlet(), ordered=False)
    receiver = Receiver(feed, link, EffectiveOptions(policy="spool"), feed.head, RedisFraming(2))
    receiver.health.fire(WAY_TO[state], "")
    assert receiver.state == state
    hub.observer.reset_mock()
    return receiver


def test_the_table_has_every_state_and_trigger_and_only_gone_is_final():
    assert set(TRANSITIONS) == set(get_args(State))
    assert {trigger for row in TRANSITIONS.values() for trigger in row} == set(get_args(Trigger))
    assert TRANSITIONS["gone"] == {}
    for state in ("live", "slow", "paused"):
        assert set(TRANSITIONS[state].values()) == set(TRANSITIONS) - {state}


@pytest.mark.parametrize("trigger", get_args(Trigger))
@pytest.mark.parametrize("state", get_args(State))
def test_a_listed_trigger_is_reported_once_and_any_other_is_ignored(state, trigger):
    receiver = receiver_in(state)
    receiver.health.fire(trigger, "a reason")
    listed = trigger in TRANSITIONS[state]
    assert receiver.state == TRANSITIONS[state].get(trigger, state)
    assert receiver.health.reason == ("a reason" if listed else "")
    assert receiver.plain == (receiver.state == "live")
    assert [call.args for call in receiver.feed.hub.observer.state_changed.mock_calls] == [(receiver, state)] * listed


def test_a_paused_receiver_that_loses_events_stays_paused():
    receiver = receiver_in("paused")
    receiver.health.fell_behind("it lost events")
    assert receiver.state == "paused"


def test_resuming_a_slow_receiver_that_was_not_paused_leaves_it_slow():
    receiver = receiver_in("slow")
    receiver.resume()
    assert receiver.state == "slow"


@pytest.mark.parametrize("paused", [False, True])
def test_during_a_snapshot_max_lag_applies_to_a_watcher_that_keeps_up_only_if_it_pauses(paused):
    hub = Hub(1 << 20, lambda: 100, Mock(), Mock())
    feed = Feed(hub, Mock(), (0, b"m"), Cursor(0, 0, 0), Cursor(0, 0, 0))
    link, framing = Link(hub, NoOutlet(), ordered=False), NativeFraming(1)
    options = EffectiveOptions(policy="disconnect", max_lag=2)
    watcher = Receiver(feed, link, options, feed.head, framing, framing, Window(2))
    watcher.start_afresh("")
    link.send_now()
    watcher.grant(1, 2, 0)  # it has taken `Reset`, and waits for the first page
    if paused:
        watcher.pause()
    feed.append(Record(0, 0, 99, [100] * 3, [b"a", b"b", b"c"], [b""] * 3))
    watcher.check(100)
    assert watcher.state == ("gone" if paused else "live")
