"""What an engine hands to a feed: runs of events from a log, gaps in it, and pages of a map."""

from collections.abc import Iterable

from msgspec import Struct

EVENT_OVERHEAD_BYTES = 64
"""Added to the bytes of an event's key and value to give its *weight*, so a bound in bytes also bounds a count."""


class Record(Struct, gc=False):
    """Consecutive events of one log, the first of them numbered `after + 1`.

    `offset` is the weight of all events before them, and `size` is theirs. A stamp is an event's time in microseconds
    on the engine's clock, and never falls along a log. A value of `None` is a delete.
    """

    after: int
    offset: int
    size: int
    stamps: list[int]
    keys: list[bytes | None]
    values: list[bytes | None]


class Gap(Struct, frozen=True):
    """The events asked for are gone. The log resumes after event number `after`, at `offset`."""

    after: int
    offset: int
    reason: str


class Page(Struct):
    """Entries of a map, and the cursor for the next page: 0 after the last. A page may be empty."""

    cursor: int
    keys: list[bytes]
    values: list[bytes]


def weight(keys: Iterable[bytes | None], values: list[bytes | None] | list[bytes]) -> int:
    """The total weight of these events, in bytes."""
    return sum(map(len, filter(None, keys))) + sum(map(len, filter(None, values))) + EVENT_OVERHEAD_BYTES * len(values)


def weights(keys: Iterable[bytes | None], values: Iterable[bytes | None]) -> list[int]:
    """The weight of each event, in bytes."""
    return [len(key or b"") + len(value or b"") + EVENT_OVERHEAD_BYTES for key, value in zip(keys, values, strict=True)]
