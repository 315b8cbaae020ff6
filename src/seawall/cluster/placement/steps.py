"""The steps that carry out a plan. Each one's `str` describes it for the operator."""

from collections.abc import Sequence
from dataclasses import dataclass

from seawall.cluster.placement.model import Place


@dataclass(frozen=True)
class Swap:
    """A planned failover: the shard's replica on the host `new` replaces its primary on `old`."""

    shard: int
    old: str
    new: str

    def __str__(self) -> str:
        return f"Make the replica of shard {self.shard} on {self.new} its primary, in place of {self.old}"


@dataclass(frozen=True)
class Rehome:
    """Adds a copy on `new` and, once that has caught up, removes the one on `old`. Either host may be `None`."""

    shard: int
    old: str | None
    new: str | None
    heir: str | None = None
    """If the copy on `old` is the primary, the host that takes over before it is removed."""
    donor: int | None = None
    """The shard whose server on `new` is taken, if that host has no idle one."""
    donor_goes_short: bool = False

    def __str__(self) -> str:
        if self.old and self.new:
            text = f"Move the copy of shard {self.shard} from {self.old} to {self.new}"
        elif self.new:
            text = f"Add a copy of shard {self.shard} on {self.new}"
        else:
            text = f"Remove the surplus copy of shard {self.shard} on {self.old}"
        if self.donor_goes_short:
            text += f", using the second of shard {self.donor}'s servers there, as no server is idle"
        elif self.donor is not None:
            text += f", using a server that shard {self.donor} has to spare"
        return text + (f", with the primary going to {self.heir}" if self.heir else "")


@dataclass(frozen=True)
class Create:
    """Starts a new shard, which has no slots yet."""

    shard: int
    place: Place

    def __str__(self) -> str:
        replicas = f" and replicas on {', '.join(self.place.replicas)}" if self.place.replicas else ""
        return f"Start shard {self.shard}, with its primary on {self.place.primary}{replicas}"


@dataclass(frozen=True)
class Disband:
    """Frees the servers of a shard that has given all its slots away."""

    shard: int

    def __str__(self) -> str:
        return f"Free the servers of shard {self.shard}, which by then has no slots"


@dataclass(frozen=True)
class MoveSlots:
    """Moves a range of slots from shard `old` to shard `new`."""

    slots: range
    old: int
    new: int
    why: str = ""

    def __str__(self) -> str:
        noun = "slot" if len(self.slots) == 1 else "slots"
        return f"Move {noun} {spans([self.slots])} from shard {self.old} to shard {self.new}{self.why}"


@dataclass(frozen=True)
class Join:
    """Brings an empty server into the cluster."""

    server: str

    def __str__(self) -> str:
        return f"Bring the server {self.server} into the cluster"


@dataclass(frozen=True)
class Dismiss:
    """Removes a server from the cluster, and makes the others forget it."""

    id: str
    server: str

    def __str__(self) -> str:
        return f"Remove the server {self.server} from the cluster"


Step = Swap | Rehome | Create | Disband | MoveSlots | Join | Dismiss


def spans(slots: Sequence[range]) -> str:
    return ",".join(str(span[0]) if len(span) == 1 else f"{span[0]}-{span[-1]}" for span in slots)
