"""Judges from periodic samples whether a receiver is slow.

It takes two bad samples in a row to become slow, and one second below half of every threshold to recover. So a burst
that is absorbed marks nobody as slow, and a receiver near a threshold does not flap.
"""

# mypyc: compile

from typing import Final, NamedTuple, final

from seawall.base.quantities import format_size
from seawall.feeds.thresholds import Thresholds

CALM_FOR_US: Final = 1_000_000
_BAD_SAMPLES: Final = 2


class Sample(NamedTuple):
    """A receiver's figures at one check."""

    lag_events: int
    lag_bytes: int
    lag_seconds: float
    wait: float
    """The longest that a send has waited for room since the last sample, in seconds, even if it still waits."""
    buffer_full: bool
    """Whether the client's buffer, rather than the socket, made it wait."""
    blocks_writers: bool
    """Whether publishers are waiting for it."""
    entries: bool = False
    """Whether it has yet to take entries of a snapshot, which are not lag."""


@final
class Slowness:
    """One receiver's recent samples, reduced to what the next verdict needs."""

    __slots__ = ("_bad", "_calm_since", "_held", "_thresholds", "trend")

    def __init__(self, thresholds: Thresholds) -> None:
        self.trend = 0.0
        """The time to complete a send, in seconds, smoothed."""
        self._thresholds = thresholds
        self._bad = self._calm_since = self._held = 0

    def judge(self, sample: Sample, now: int) -> str | None:
        """Returns why the receiver is slow, the empty string if it has recovered, or `None` for no change."""
        self.trend = (self.trend + sample.wait) / 2 if self.trend + sample.wait > 0.001 else 0.0
        self._held = (self._held or now) if sample.blocks_writers else 0
        reason = self._threshold_passed(sample, now, 1.0)
        self._bad = self._bad + 1 if reason else 0
        if reason or self._held or self._threshold_passed(sample, now, 0.5):
            self.disturb()
            return reason if self._bad >= _BAD_SAMPLES else None
        self._calm_since = self._calm_since or now
        return "" if now - self._calm_since >= CALM_FOR_US else None

    def disturb(self) -> None:
        """Restarts the calm period that recovery needs, as when the receiver had to skip events."""
        self._calm_since = 0

    def _threshold_passed(self, sample: Sample, now: int, share: float) -> str | None:
        limits = self._thresholds
        if (sample.lag_events or sample.entries) and self.trend > share * limits.send_seconds:
            cause = "its client's buffer is full" if sample.buffer_full else "its socket is full"
            return f"{cause}: a send takes {self.trend:.1f} s"
        if sample.lag_seconds > share * limits.seconds:
            return f"it is {sample.lag_seconds:.1f} s behind"
        if sample.lag_events > share * limits.events:
            return f"it is {sample.lag_events:,} events behind"
        if sample.lag_bytes > share * limits.size:
            return f"it is {format_size(sample.lag_bytes)} behind"
        if self._held and now - self._held > limits.seconds * 1e6:
            return "publishers are waiting for it"
        return None
