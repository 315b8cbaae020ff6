"""What one server believes about the cluster: its answer to CLUSTER NODES."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from seawall.cluster.placement.model import SLOTS
from seawall.engine.valkey.net.address import Endpoint
from seawall.errors import Unavailable


@dataclass(frozen=True)
class Member:
    """One line of CLUSTER NODES."""

    id: str
    endpoint: Endpoint
    primary: str | None
    """The id of its primary, or `None` if it is a primary itself."""
    slots: tuple[range, ...]
    doubted: bool
    """It is thought to have failed, has no address, or has not finished its handshake."""
    flags: frozenset[str] = field(default=frozenset(), compare=False)
    hostname: str = field(default="", compare=False)
    moving: tuple["OpenSlot", ...] = field(default=(), compare=False)
    """Its slots that are marked MIGRATING or IMPORTING. A server shows these only on its own line."""
    epoch: int = field(default=0, compare=False)
    """Of two primaries that claim a slot, the one with the higher epoch gets it."""

    def owns(self, slot: int) -> bool:
        return any(slot in span for span in self.slots)


class OpenSlot(NamedTuple):
    """A slot that is being moved key by key. `source` and `target` are members' ids."""

    slot: int
    source: str
    target: str


View = dict[Endpoint, Member]


def parse_all(text: bytes) -> list[Member]:
    """Parses CLUSTER NODES, or the file in which a server keeps it. Raises `Unavailable` for a malformed line."""
    lines = (line.split() for line in text.decode(errors="replace").splitlines())
    try:
        return [_member(*words) for words in lines if len(words) >= 8]
    except ValueError as error:
        raise Unavailable(f"a server's list of the cluster's members cannot be read: {error}") from None


def covers_all_slots(members: Iterable[Member]) -> bool:
    return sum(len(span) for member in members for span in member.slots) == SLOTS


def _member(id: str, address: str, flags: str, primary: str, *rest: str) -> Member:
    host, _, port = address.partition("@")[0].rpartition(":")
    spans = [span.split("-") for span in rest[4:] if not span.startswith("[")]
    marks = re.findall(r"\[(\d+)-([<>])-(\w+)]", " ".join(rest[4:]))
    return Member(
        id=id,
        endpoint=Endpoint(host, int(port)),
        primary=None if primary == "-" else primary,
        slots=tuple(range(int(span[0]), int(span[-1]) + 1) for span in spans),
        doubted=not {"fail", "fail?", "handshake", "noaddr"}.isdisjoint(flags.split(",")),
        flags=frozenset(flags.split(",")),
        hostname=[*address.split(","), ""][1],
        moving=tuple(OpenSlot(int(slot), *((id, other) if way == ">" else (other, id))) for slot, way, other in marks),
        epoch=int(rest[2]),
    )
