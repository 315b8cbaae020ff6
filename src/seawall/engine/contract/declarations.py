"""How an operation describes itself.

Rights, hot keys, backpressure, the order of resent writes, and both engines' checks for room read these declarations.
None of them knows the operations by name.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Final, Generic, Literal, TypeVar, final

from seawall.base.names import map_of

if TYPE_CHECKING:
    import typing_extensions

    R = typing_extensions.TypeVar("R", default=Any)  # so that a bare `Op` is one with any result
else:
    R = TypeVar("R")

TOPICS: Final = -1
LogId = tuple[int, bytes]
"""`(TOPICS, name)` for a topic, and `(database, name)` for a map's changes."""

ANY: Final = -2
PRESENT: Final = -1
ABSENT: Final = 0
"""These three are what a conditional write may expect in place of a version."""

Right = Literal["read", "write", "admin"]


@final
@dataclass(frozen=True, slots=True)
class Traits:
    """What the rest of the node needs to know of an operation. No field has a default, so none can be forgotten."""

    right: Right
    """The right that a caller needs on whatever `on` names."""
    on: Literal["keys", "map", "topic", "limiter", "fabric"]
    """What it acts on. For "keys" the operation sets `db` and `keys`, and for the next three it sets `subject`."""
    writes: bool
    """Whether it may change anything. If it cannot, its outcome is never unknown."""
    events: bool
    """Whether each of its keys, or each of its messages to a topic, may add an event. If so, backpressure holds it."""
    ordered: bool
    """Whether it is refused when sent again after a later write to its map or topic. See `engine.ordering`."""
    room: Literal["none", "replaces", "adds", "lease", "leased_value"]
    """How it can take more memory or disk, which decides what a full engine does with it. See `engine.room`.

    - "none": it takes no more, or only an amount that has a bound of its own. It is not refused.
    - "replaces": its `values` take the place of its keys' values, so it grows only if they are larger or new.
    - "adds": its `values` come on top of what is stored.
    - "lease": it stores a lease, which may use the reserve.
    - "leased_value": as "replaces", but the state of a scheduled job may use the reserve.
    """


class Op(Generic[R]):
    """An operation whose result is an `R`. A subclass that declares no `traits` fails when it is defined.

    One that fails has the `Error` as its result, and has done nothing unless that is `OutcomeUnknown`.
    """

    traits: Traits
    db: int
    keys: Sequence[bytes]
    subject: bytes | None
    """The name of the map, topic or limiter that it acts on. `None` stands for all of them."""
    values: Sequence[bytes] = ()
    """What it stores: a value for each key, or the messages for a topic."""
    expect: int = ANY
    """The version that its key must have for it to take effect."""

    def __init_subclass__(cls) -> None:
        if not hasattr(cls, "traits"):
            raise TypeError(f"the operation {cls.__name__} must declare its traits")

    def events(self) -> Mapping[LogId, int]:
        """The most events that it may add to each log."""
        if not self.traits.events:
            return {}
        if self.traits.on == "keys":
            return Counter((self.db, map_of(key)) for key in self.keys)
        return {(TOPICS, self.subject or b""): len(self.values)}

    def values_read(self, result: R) -> Sequence[bytes | None]:
        """The value that the result holds for each key, or `None`. Hot keys are weighed by these."""
        return (None,) * len(self.keys)
