"""The five policies for a receiver that falls behind.

A policy only decides. `Receiver` acts on the decision in the node, and `Backlog` in a client that receives by UDP.
"""

# mypyc: compile

from typing import ClassVar, Final

MAX_BLOCKED_BYTES: Final = 64 * 1024 * 1024


class Spool:
    """The receiver is sent every event, in order, for as long as the log holds its place. The base of all policies."""

    blocks: bool = False
    conflates: bool = False
    skips: bool = False
    """Whether a receiver that cannot be told of a loss may be skipped, rather than cut off."""
    disconnects: bool = False
    limits_lag: bool = False
    """Whether a receiver that passes `max_lag` loses events or is disconnected."""
    default_max_lag: ClassVar[int] = 0

    def __init__(self, max_lag: int) -> None:
        self.max_lag = max_lag

    def excess(self, unsent: int, lag: int, grace: int) -> int:
        """By how many events a receiver is past its limit. Above 0, it must be conflated, skipped or disconnected.

        `unsent` events wait for the receiver, and `lag` adds those that were sent but not yet taken. `grace` is how
        much of that it began with, having resumed from an old position.
        """
        return 0

    @property
    def reason(self) -> str:
        """Why a receiver with an excess lost events."""
        return f"it was more than max_lag, {self.max_lag:,} events, behind"

    def room(self, lag_events: int, lag_bytes: int, stretched: bool) -> int:
        """How many more events publishers may add, given the receiver's lag. It is asked only of a policy that blocks.

        `stretched` doubles the limits. It is for a write that the receiver's own handler is waiting for, which would
        otherwise deadlock.
        """
        if stretched:
            return 2 * self.max_lag + 1 - lag_events if lag_bytes < 2 * MAX_BLOCKED_BYTES else 0
        return self.max_lag - lag_events if lag_bytes < MAX_BLOCKED_BYTES else 0


class Conflate(Spool):
    """While the receiver is behind, it gets only the newest event of each key."""

    conflates = True

    def excess(self, unsent: int, lag: int, grace: int) -> int:
        return lag - self.max_lag if self.max_lag else 0


class Drop(Spool):
    """The receiver skips the events that are more than `max_lag` behind the head."""

    default_max_lag: ClassVar[int] = 10_000
    skips = True
    limits_lag = True

    def excess(self, unsent: int, lag: int, grace: int) -> int:
        return unsent - self.max_lag


class Block(Spool):
    """Publishers wait while the receiver is `max_lag` events behind."""

    default_max_lag: ClassVar[int] = 1000
    blocks = True


class Disconnect(Spool):
    """The receiver is closed on falling `max_lag` events behind.

    One that resumes from further back may catch up first.
    """

    default_max_lag: ClassVar[int] = 10_000
    disconnects = True
    limits_lag = True

    def excess(self, unsent: int, lag: int, grace: int) -> int:
        return lag - self.max_lag - grace


POLICIES: Final[dict[str, type[Spool]]] = {
    "spool": Spool,
    "conflate": Conflate,
    "drop": Drop,
    "block": Block,
    "disconnect": Disconnect,
}
