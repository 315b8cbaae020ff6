"""The node's record of a UDP receiver. The client applies the policy, and reports its counts to the node."""

# mypyc: compile

from typing import final

from seawall.errors import Invalid
from seawall.feeds.batch import Cursor, between
from seawall.feeds.options import EffectiveOptions
from seawall.feeds.window import Window
from seawall.node.subscriptions.rules import RequestedOptions
from seawall.node.subscriptions.subscription import Caller, Start, Subscription
from seawall.wire.resp.framing import Framing, NativeFraming, Notices


@final
class Member(Subscription):
    """A receiver that is sent no events itself: its channel sends them, and its link carries only notices.

    Its cursor is after the last message that its client has reported as delivered, conflated or lost.
    """

    __slots__ = ("_complaint", "_complaint_ends", "_native", "_oldest", "_passed", "held")

    def __init__(
        self,
        start: Start,
        caller: Caller,
        requested: RequestedOptions,
        framing: Framing,
        notices: Notices | None,
        window: Window | None,
    ) -> None:
        assert isinstance(notices, NativeFraming)
        self._native = notices
        self.held = self._passed = 0
        """`held` is how many messages of an earlier subscription waited in the client when this one began."""
        self._oldest = 0  # the stamp of the first message that waits in its client
        self._complaint, self._complaint_ends = "", 0
        options = start.options
        dropping = EffectiveOptions("drop", options.max_lag, options.max_age, options.thresholds)  # it needs no index
        super().__init__(Start(start.feed, dropping, start.cursor), caller, requested, framing, notices, window)
        self.options = options

    def may_be_plain(self) -> bool:
        return False

    @property
    def offered(self) -> int:
        return self.held + super().offered

    @property
    def lag_events(self) -> int:
        return self.offered - self._passed

    def lag_seconds(self, now: int) -> float:
        if self._passed < self.held and self._oldest:  # the held messages are from before its cursor
            return max(0, now - self._oldest) / 1e6
        return super().lag_seconds(now)

    def at_rest(self) -> bool:
        return super().at_rest() and (self._passed >= self.held or self.state == "gone")

    def tally(self, passed: int, conflated: int, lost: int, oldest: int) -> None:
        """Takes the client's counts since the feed began, and the stamp of the first message that waits there."""
        feed, number = self.feed, self._start + max(0, passed - self.held)
        newly_conflated, newly_lost = conflated - self.conflated, lost - self._lost
        least_passed = self._passed + newly_conflated + newly_lost
        if min(newly_conflated, newly_lost) < 0 or not least_passed <= passed <= self.offered:
            raise Invalid(
                f"{passed} passed, {conflated} conflated and {lost} lost do not fit the {self.offered} offered"
            )
        self.cursor = between(self.cursor, feed.head, number)
        if self.cursor is not feed.head:
            self.cursor = Cursor(number, self.cursor.offset, oldest or feed.hub.now())
        self._passed, self.conflated, self._lost, self._oldest = passed, conflated, lost, oldest
        feed.hub.totals.conflated += newly_conflated
        feed.hub.totals.lost += newly_lost
        feed.activate()
        if newly_lost:
            self.health.fell_behind(self._current_complaint or "it lost events, on the network or by falling behind")
        elif newly_conflated:
            self.health.slowness.disturb()

    def asks_too_much(self, reason: str) -> None:
        self._complain(reason, 0.5)

    def muted(self, seconds: float, reason: str) -> None:
        self.link.say(self._native.muted(seconds))
        self._complain(reason, seconds)

    def rekey(self, id: bytes, key: bytes) -> None:
        self.link.say(self._native.key(id, key))

    def wake(self) -> None:
        """Does nothing, since its channel does the sending."""

    def check(self, now: int) -> None:
        if complaint := self._current_complaint:
            self.health.fell_behind(complaint)
        self.health.check(now, True)

    @property
    def _current_complaint(self) -> str:
        return self._complaint if self.feed.hub.now() < self._complaint_ends else ""

    def _complain(self, reason: str, seconds: float) -> None:
        """Keeps the receiver marked as slow, for this reason, for `seconds`."""
        self._complaint, self._complaint_ends = reason, self.feed.hub.now() + int(seconds * 1e6)
        self.health.fell_behind(reason)
