"""How the hub shares the event loop, under a clock that only work moves."""

from collections import Counter
from unittest.mock import Mock

import pytest

from seawall.base.names import TOPICS
from seawall.base.records import Record
from seawall.feeds.batch import Cursor
from seawall.feeds.feed import Feed
from seawall.feeds.hub import MAX_SLICE_US, MIN_SLICE_US, Hub
from seawall.feeds.link import Link
from seawall.feeds.options import EffectiveOptions
from seawall.feeds.receiver import Receiver
from seawall.wire.resp.framing import RedisFraming

WRITE_US = 10


@pytest.mark.parametrize(("turn_us", "slice_us"), [(0, MIN_SLICE_US), (2000, 500), (100_000, MAX_SLICE_US)])
def test_a_slice_grows_with_the_turns_between_slices(turn_us, slice_us):
    soon, spent = [], Counter(clock=1)
    hub = Hub(1 << 20, lambda: spent["clock"], soon.append, Mock())
    outlet = Mock(send=lambda frames: spent.update(clock=WRITE_US) or True, direct=lambda: None)
    feed = Feed(hub, Mock(), (TOPICS, b"t"), Cursor(0, 0, 0), Cursor(0, 0, 0))
    for _ in range(1000):
        Receiver(feed, Link(hub, outlet, True), EffectiveOptions("spool"), feed.head, RedisFraming(2))
    feed.append(Record(0, 0, 65, [1], [None], [b"m"]))
    soon.pop()()
    spent["clock"] += turn_us
    before = spent["clock"]
    soon.pop()()
    assert spent["clock"] - before == slice_us
