"""A receiver's cursor and counts, and `advance`, the one step that moves them when events are sent."""

from abc import abstractmethod
from collections.abc import Collection

from seawall.base.records import EVENT_OVERHEAD_BYTES
from seawall.errors import Error
from seawall.feeds.batch import Cursor
from seawall.feeds.cached_log import CachedLog
from seawall.feeds.link import Link, Producer
from seawall.feeds.options import EffectiveOptions
from seawall.feeds.policies import POLICIES
from seawall.feeds.totals import Totals
from seawall.feeds.window import Window
from seawall.wire.resp.framing import Framing, Notices


class Reader(Producer):
    """The base of `Receiver`: what its feed, its health, its snapshot and the fast paths need of it.

    Its counts are of events, and always offered = delivered + conflated + lost + lag_events.
    """

    __slots__ = (
        "_lost",
        "_start",
        "conflated",
        "feed",
        "framing",
        "link",
        "notices",
        "options",
        "plain",
        "policy",
        "window",
    )
    framing: Framing
    notices: Notices | None
    plain: bool
    """Whether it is live and takes events just as they come, so that inline delivery or a broadcast may serve it."""

    def __init__(
        self, feed: CachedLog, link: Link, options: EffectiveOptions, cursor: Cursor, window: Window | None
    ) -> None:
        self.feed, self.link, self.options, self.window = feed, link, options, window
        self.cursor = feed.head if cursor.number == feed.head.number else cursor
        self.policy = POLICIES[options.policy](options.max_lag)
        self.due, self.plain = False, self.may_be_plain()
        self.conflated = self._lost = 0
        self._start = cursor.number

    @property
    def offered(self) -> int:
        return self.feed.head.number - self._start

    @property
    def lost(self) -> int:
        return self._lost + (self.window.stale if self.window else 0)

    @property
    def delivered(self) -> int:
        return self.offered - self.conflated - self.lost - self.lag_events

    @property
    def unsent(self) -> int:
        return self.feed.head.number - self.cursor.number

    @property
    def lag_events(self) -> int:
        """The events not yet sent, and those sent that its application has not yet taken."""
        return self.unsent + (self.window.events if self.window else 0)

    @property
    def lag_bytes(self) -> int:
        size = self.feed.head.offset - self.cursor.offset + (self.window.size if self.window else 0)
        return max(0, size - EVENT_OVERHEAD_BYTES * self.lag_events)

    def lag_seconds(self, now: int) -> float:
        """The age of the oldest event that its application has not yet taken, or 0 if there is none."""
        oldest = self.window and self.window.oldest
        if not oldest and self.cursor is not self.feed.head:
            oldest = self.cursor.stamp
        return max(0, now - oldest) / 1e6 if oldest else 0.0

    def may_be_plain(self) -> bool:
        """False under `max_age` or `block`, since the fast paths neither check ages nor release publishers."""
        return not (self.options.max_age or self.policy.blocks)

    def room(self, stretched: bool = False) -> int:
        """Under the `block` policy, how many more events publishers may add before they wait for this receiver."""
        return self.policy.room(self.lag_events, self.lag_bytes, stretched)

    @abstractmethod
    def is_stuck(self, now: int) -> bool:
        """Whether it is paused, or its socket or its client has taken nothing for a while."""

    @abstractmethod
    def at_rest(self) -> bool:
        """Whether `check` has nothing to do: it is gone, or is live and its client has taken everything."""

    @abstractmethod
    def check(self, now: int) -> None:
        """Applies its policy and judges its state. It runs at each tick, as a stalled receiver asks for nothing."""

    @abstractmethod
    def end(self, error: Error) -> None:
        """Closes it from the node's side, and tells its client why."""

    @abstractmethod
    def pass_over_all(self) -> None:
        """Moves a watcher's cursor to the head. Its snapshot has not begun, and will include the changes skipped."""


def advance(
    receivers: Collection[Reader], totals: Totals, end: Cursor, count: int, size: int, stamp: int, now: int
) -> None:
    """Records that each of `receivers` has been sent the same `count` events, which take it to the cursor `end`.

    Inline delivery, a broadcast and `Receiver.take` all end in this step. `size` is the events' weight in bytes, and
    `stamp` the time of the first. It takes many receivers at once, so that a broadcast makes no call for each.
    """
    for receiver in receivers:
        receiver.cursor = end
        if receiver.window:
            receiver.window.spend(count, size, stamp, now)
    totals.sent += count * len(receivers)
