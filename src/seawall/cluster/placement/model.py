"""What the planner is given, and what it gives."""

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
        rest = list(self.hosts)
        rest.remove(host)
        return Place(host, tuple(sorted(rest)))


@dataclass(frozen=True)
class Host:
    name: str
    zone: str = ""
    servers: int | None = None
    """How many copies it can hold. `None` if it starts servers as they are needed."""


@dataclass(frozen=True)
class Shard:
    copies: int
    """How many it should have."""
    place: Place | None = None
    """Where it is. That may name hosts that the plan must not use."""
    pinned: str | None = None
    load: float = 0.0
    """Of its primary, in cores."""
    size: int = 0


@dataclass(frozen=True)
class Problem:
    hosts: Sequence[Host]
    shards: Sequence[Shard]

    @cached_property
    def zones(self) -> dict[str, str]:
        """By host. One with none is a zone by itself."""
        return {host.name: host.zone or f"of {host.name}" for host in self.hosts}

    @cached_property
    def zone_count(self) -> int:
        return len(set(self.zones.values()))

    @property
    def most_primaries(self) -> int:
        """That a host can have, for the rest to be a majority when it is lost."""
        return (len(self.shards) - 1) // 2

    def shared_zones(self, hosts: Iterable[str], copies: int) -> int:
        """How many of these hosts are in the zone of another, if there are enough zones for none to be."""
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
