"""What a node knows of how up to date it is with one partition. It does no I/O, and is handed the time."""

from collections.abc import Callable

Version = tuple[int, int]
"""Of a partition: its era, and its last stamp. A copy with a version has every write up to it."""


class LeastVersion:
    """The least version that a replica must have to be believed, so that reads through one node never go back."""

    __slots__ = ("_checked_at", "version")

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.version: Version = 0, 0
        self._checked_at = 0

    def saw(self, version: Version) -> None:
        if version > self.version:
            self.version = version

    def checked(self, version: Version, asked_at: int) -> None:
        """The primary had this version at some time after `asked_at`."""
        if version > self.version:
            self.version = version
        if asked_at > self._checked_at:
            self._checked_at = asked_at

    def covers(self, time: float) -> bool:
        """Whether it has every write that was acknowledged before then."""
        return self._checked_at >= time


class Hearing:
    """Up to when the node has heard every change. A poll counts once all that it found missing has been read."""

    __slots__ = ("_pending", "_until")

    def __init__(self) -> None:
        self._until = 0
        self._pending: tuple[int, Callable[[], bool]] | None = None

    def polled(self, asked_at: int, caught_up: Callable[[], bool]) -> None:
        self.until()
        self._pending = self._pending or (asked_at, caught_up)  # under steady writes, the newest is never caught up

    def until(self) -> int:
        if self._pending and self._pending[1]():
            self._until, self._pending = max(self._until, self._pending[0]), None
        return self._until
