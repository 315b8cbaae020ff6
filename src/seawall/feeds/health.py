"""A receiver's state: `live`, `slow`, `paused` or `gone`. Each change is told to the receiver and to the node."""

from __future__ import annotations

from typing import TYPE_CHECKING

from seawall.events import State
from seawall.feeds.slowness import CALM_FOR, Sample, Slowness

if TYPE_CHECKING:
    from seawall.feeds.receiver import Receiver

_REPORT_EVERY = 1_000_000


class Health:
    __slots__ = ("_checked", "_fell_at", "_receiver", "_reported", "reason", "slowness", "state")

    def __init__(self, receiver: Receiver) -> None:
        self.state: State = "live"
        self.reason = ""
        self.slowness = Slowness(receiver.terms.thresholds)
        self._receiver = receiver
        self._checked = self._fell_at = self._reported = 0

    def become(self, state: State, reason: str) -> None:
        receiver, previous = self._receiver, self.state
        if state == previous or previous == "gone":
            return
        self.state, self.reason = state, reason
        receiver.note_plain()
        hub = receiver.feed.hub
        hub.active[receiver.feed] = None
        if state != "gone":
            self._report(hub.now())
        hub.observer.state_changed(receiver, previous)

    def fell_behind(self, reason: str) -> None:
        """It has had to skip events, which needs no second opinion."""
        self.slowness.disturb()
        self._fell_at = self._receiver.feed.hub.now()
        if self.state == "live":
            self.become("slow", reason)
        elif self.state == "slow":
            self.reason = reason

    def check(self, now: int, waited: bool) -> None:
        """`waited` is whether it has made the node wait. Lag that it did nothing to cause is the node's."""
        if self.state == "gone":
            return
        if self.state == "slow" and now - self._checked < _REPORT_EVERY and self._receiver.is_stuck(now):
            return  # nothing can have changed but its figures
        sample = self._sample(now, waited)
        verdict = self.slowness.judge(sample, now)
        self._checked = now
        if verdict and self.state == "live":
            self.become("slow", verdict)
        elif verdict == "" and self.state == "slow":
            self.become("live", "it caught up")
        elif self.state == "slow" and now - self._fell_at >= CALM_FOR:  # a recent loss says more than any threshold
            self.reason = verdict or _recovering(sample)
        if self.state != "live" and now - self._reported >= _REPORT_EVERY and not self._receiver.link.blocked_since:
            self._report(now)

    def _sample(self, now: int, waited: bool) -> Sample:
        receiver = self._receiver
        link, window, policy = receiver.link, receiver.window, receiver.policy
        for_socket = self._longest_wait(link.blocked_since, link.last_wait, link.unblocked_at, now)
        for_credit = self._longest_wait(window.full_since, window.last_wait, window.wait_ended, now) if window else 0.0
        entries = bool(window and window.holds_entries)
        if window and entries:
            for_credit = max(for_credit, (now - window.moved) / 1e6)
        own = waited or (window and window.events)
        lag = (receiver.lag_events, receiver.lag_bytes, receiver.lag_seconds(now)) if own else (0, 0, 0.0)
        holding = policy.blocks and policy.room(receiver) <= 0
        return Sample(*lag, max(for_socket, for_credit), for_credit > for_socket, holding, entries)

    def _longest_wait(self, since: int, last: int, last_ended: int, now: int) -> float:
        return max(now - since if since else 0, last if last_ended > self._checked else 0) / 1e6

    def _report(self, now: int) -> None:
        receiver, self._reported = self._receiver, now
        if receiver.notices:
            lag = receiver.lag_events, receiver.lag_bytes, receiver.lag_seconds(now)
            receiver.link.say(receiver.notices.state(self.state, self.reason, *lag))


def _recovering(sample: Sample) -> str:
    if sample.lag_events:
        return f"it is catching up, and is {sample.lag_seconds:.1f} s behind"
    return "it is taking a snapshot" if sample.entries else "it has only just caught up"
