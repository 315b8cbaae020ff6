"""The five answers to a receiver that falls behind. Each receiver has a policy object of its own."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from seawall.errors import TooSlow
from seawall.feeds.batch import between

if TYPE_CHECKING:
    from seawall.feeds.receiver import Receiver

MAX_BLOCKED_BYTES = 64 * 1024 * 1024


class Spool:
    """It is fed from the log, in order, for as long as the log holds its place. The other policies start from this."""

    __slots__ = ("max_lag",)
    default_max_lag: ClassVar[int] = 0
    blocks: ClassVar[bool] = False
    conflates: ClassVar[bool] = False
    skips: ClassVar[bool] = False
    """Whether a receiver that cannot be told of a loss may be skipped, rather than cut off."""
    limits_lag: ClassVar[bool] = False
    """Whether passing `max_lag` costs the receiver its place."""

    def __init__(self, max_lag: int) -> None:
        self.max_lag = max_lag

    def apply(self, receiver: Receiver) -> None:
        """Acts on a receiver that has made the node wait."""

    def room(self, receiver: Receiver, stretched: bool = False) -> int:
        """How many more events publishers may add. Asked only of a policy that blocks.

        The limits are stretched for a write that the receiver itself is waiting for.
        """
        if stretched:
            return 2 * self.max_lag + 1 - receiver.lag_events if receiver.lag_bytes < 2 * MAX_BLOCKED_BYTES else 0
        return self.max_lag - receiver.lag_events if receiver.lag_bytes < MAX_BLOCKED_BYTES else 0


class Conflate(Spool):
    """While it is behind, it gets only the newest event of each key."""

    __slots__ = ()
    conflates = True

    def apply(self, receiver: Receiver) -> None:
        if 0 < self.max_lag < receiver.lag_events:
            receiver.conflate_now()


class Drop(Spool):
    """It skips what is more than `max_lag` events behind the head."""

    __slots__ = ()
    default_max_lag = 10_000
    skips = limits_lag = True

    def apply(self, receiver: Receiver) -> None:
        head = receiver.feed.head
        if head.number - receiver.cursor.number > self.max_lag:
            cursor = between(receiver.cursor, head, head.number - self.max_lag)
            receiver.skip(cursor, f"it was more than max_lag, {self.max_lag:,} events, behind")


class Block(Spool):
    """Publishers wait while it is `max_lag` events behind."""

    __slots__ = ()
    default_max_lag = 1000
    blocks = True


class Disconnect(Spool):
    """It is closed on falling `max_lag` events behind. One that resumes from further back may first make that up."""

    __slots__ = ("_backlog",)
    default_max_lag = 10_000
    limits_lag = True

    def __init__(self, max_lag: int) -> None:
        super().__init__(max_lag)
        self._backlog: int | None = None

    def apply(self, receiver: Receiver) -> None:
        lag = receiver.lag_events
        self._backlog = min(lag, receiver.backlog if self._backlog is None else self._backlog)
        if lag > self.max_lag + self._backlog:
            receiver.end(TooSlow(f"the receiver fell {lag:,} events behind, and its max_lag is {self.max_lag:,}"))


POLICIES: dict[str, type[Spool]] = {
    "spool": Spool,
    "conflate": Conflate,
    "drop": Drop,
    "block": Block,
    "disconnect": Disconnect,
}
