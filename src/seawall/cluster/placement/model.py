"""The planner's input and output, and how a placement is scored."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

SLOTS = 16384


class Place(NamedTuple):
    """The hosts of a shard's copies."""

    primary: str
    replicas: tuple[str, ...]

    @property
    def hosts(self) -> tuple[str, ...]:
        return self.primary, *self.replicas

    def led_by(self, host: str) -> "Place":
        """The same hosts, with the primary on `host`."""
        rest = list(self.hosts)
        rest.remove(host)
        return Place(host, tuple(sorted(rest)))


@dataclass(frozen=True)
class Host:
    """A host that may be given copies."""

    name: str
    zone: str = ""
    servers: int | None = None
    """How many copies it can hold. `None` if it starts servers as they are needed."""


@dataclass(frozen=True)
class Shard:
    """A shard to be placed."""

    copies: int
    """How many copies it should have, counting the primary."""
    place: Place | None = None
    """Where it is now, or `None` if it is new. This may name hosts that the plan must not use."""
    pinned: str | None = None
    """The host for which its primary is reserved, if any."""
    load: float = 0.0
    """The CPU that its primary uses, in cores."""
    size: int = 0


@dataclass(frozen=True)
class Problem:
    """The hosts and the shards to place on them. A shard's number is its index."""

    hosts: Sequence[Host]
    shards: Sequence[Shard]

    @cached_property
    def zones(self) -> dict[str, str]:
        """Each host's zone. A host that has none counts as a zone by itself."""
        return {host.name: host.zone or f"of {host.name}" for host in self.hosts}

    @cached_property
    def zone_count(self) -> int:
        return len(set(self.zones.values()))

    @property
    def most_primaries(self) -> int:
        """The most primaries that one host may have. With more, its loss would leave no majority to elect others."""
        return (len(self.shards) - 1) // 2

    def shared_zones(self, hosts: Iterable[str], copies: int) -> int:
        """How many of these hosts repeat another's zone. It is 0 if there are too few zones to avoid that."""
        distinct = set(hosts)
        return len(distinct) - len({self.zones.get(h, h) for h in distinct}) if self.zone_count >= copies else 0


class Score(NamedTuple):
    """How far a placement is from each rule, in their order. Lower is better."""

    shared_hosts: int
    shared_zones: int
    excess_primaries: int
    broken_reservations: int
    uneven_copies: int
    uneven_primaries: int


def score(problem: Problem, places: Sequence[Place]) -> Score:
    copies, primaries = count_copies(places).values(), count_primaries(places).values()
    pairs = list(zip(problem.shards, places, strict=True))
    return Score(
        sum(len(place.hosts) - len(set(place.hosts)) for place in places),
        sum(problem.shared_zones(place.hosts, shard.copies) for shard, place in pairs),
        sum(max(0, count - problem.most_primaries) for count in primaries),
        sum(shard.pinned not in (None, place.primary) for shard, place in pairs),
        sum(count * count for count in copies),
        sum(count * count for count in primaries),
    )


def count_copies(places: Iterable[Place]) -> Counter[str]:
    return Counter(host for place in places for host in place.hosts)


def count_primaries(places: Iterable[Place]) -> Counter[str]:
    return Counter(place.primary for place in places)
