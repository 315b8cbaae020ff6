"""Orders the steps from one placement to another, so that no shard is ever on fewer hosts than it had or needs.

A new copy is made before the old one is removed, which needs a free server. If the host has none idle, one is taken
from a shard that has a surplus copy, or failing that from a shard that has two copies on that host.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from seawall.cluster.placement.model import Place, count_copies, count_primaries
from seawall.cluster.placement.steps import Create, Rehome, Step, Swap


class Sequencer:
    """Simulates a cluster's changes. `steps` has the steps so far, and `places` the placement after them."""

    def __init__(self, places: Mapping[int, Place], idle: Mapping[str, int | None]) -> None:
        """`idle` has the free servers of each host that may be given copies, or `None` for any number."""
        self.places = dict(places)
        self.steps: list[Step] = []
        self._idle = {host: math.inf if count is None else count for host, count in idle.items()}
        self._goal: Mapping[int, Place] = {}

    def reach(self, goal: Mapping[int, Place], may_stay: Callable[[int, str], bool]) -> list[tuple[int, str]]:
        """Adds the steps toward `goal`. Returns each shard and host for which no free server could be found.

        `may_stay` says whether a surplus copy of a shard on a host may be kept.
        """
        self._goal, parked = goal, set[int]()
        self.swap_roles(goal)
        while (missing := self._missing()) and (self._rehome_some(missing) or self._park(missing, parked)):
            pass
        self.swap_roles(goal)
        for number in self.places:
            for host in self._extra(number):
                hosts = self.places[number].hosts
                if len(hosts) > len(goal[number].hosts) and (hosts.count(host) > 1 or not may_stay(number, host)):
                    self._rehome(number, host, None)
        return missing + self._create({number: place for number, place in goal.items() if number not in self.places})

    def swap_roles(self, goal: Mapping[int, Place]) -> None:
        """Adds the swaps that are possible now.

        Hosts with the fewest primaries gain theirs first, so that no host holds a majority along the way.
        """
        due = [n for n, place in self.places.items() if goal[n].primary in set(place.replicas) - {place.primary}]
        counts = count_primaries(self.places.values())
        while due:
            due.remove(number := min(due, key=lambda n: (counts[goal[n].primary], -counts[self.places[n].primary])))
            old, new = self.places[number].primary, goal[number].primary
            counts.update({old: -1, new: 1})
            self.places[number] = self.places[number].led_by(new)
            self.steps.append(Swap(number, old, new))

    def _missing(self) -> list[tuple[int, str]]:
        """The copies still to be made, as shard and host. Shards that are on the fewest hosts come first."""
        numbers = sorted(self.places, key=lambda number: len(set(self.places[number].hosts)))
        return [(n, host) for n in numbers for host in _less(self._goal[n].hosts, self.places[n].hosts)]

    def _extra(self, number: int) -> list[str]:
        """The hosts of a shard's unwanted copies, in order of removal: duplicates first, and the primary last."""
        place = self.places[number]
        extra = _less(place.hosts, self._goal[number].hosts)
        return sorted(extra, key=lambda host: (place.hosts.count(host) == 1, host == place.primary))

    def _rehome_some(self, missing: Sequence[tuple[int, str]]) -> bool:
        before = len(self.steps)
        for number, host in missing:
            if self._idle[host]:
                self._add(number, host)
        if len(self.steps) > before:
            return True
        for can_give in (self._has_to_spare, self._has_two):
            for number, host in missing:
                for donor, place in self.places.items():
                    if host in place.replicas and host in self._extra(donor) and can_give(donor, host):
                        self._add(number, host, donor)
                        return True
        return False

    def _has_two(self, number: int, host: str) -> bool:
        return self.places[number].hosts.count(host) > 1

    def _has_to_spare(self, number: int, host: str) -> bool:
        hosts, wanted = self.places[number].hosts, len(self._goal[number].hosts)
        return len(hosts) > wanted and (self._has_two(number, host) or len(set(hosts)) > wanted)

    def _park(self, missing: Sequence[tuple[int, str]], parked: set[int]) -> bool:
        """Frees a server where one is needed, by moving its copy to an idle server elsewhere for a while."""
        needed = {host for _, host in missing}
        for number, place in self.places.items():
            for old in self._extra(number) if number not in parked else ():
                free = [host for host, count in self._idle.items() if count and host not in place.hosts]
                if old in needed and free:
                    parked.add(number)
                    self._rehome(number, old, free[0])
                    return True
        return False

    def _add(self, number: int, host: str, donor: int | None = None) -> None:
        is_full = len(self.places[number].hosts) >= len(self._goal[number].hosts)
        self._rehome(number, self._extra(number)[0] if is_full else None, host, donor)

    def _rehome(self, number: int, old: str | None, new: str | None, donor: int | None = None) -> None:
        place, heir, short = self.places[number], None, False
        if new:
            place = Place(place.primary, (*place.replicas, new))
            if donor is None:
                self._idle[new] -= 1
            else:
                given = self.places[donor] = _without(self.places[donor], new)
                short = len(given.hosts) < len(self._goal[donor].hosts)
        if old:
            if old not in place.replicas:
                wanted = self._goal[number].primary
                place = place.led_by(heir := wanted if wanted in place.replicas else place.replicas[-1])
            place = _without(place, old)
            if old in self._idle:
                self._idle[old] += 1
        self.places[number] = place
        self.steps.append(Rehome(number, old, new, heir, donor, short))

    def _create(self, new: Mapping[int, Place]) -> list[tuple[int, str]]:
        """Creates all the new shards or none, since slots are shared among all of them. Returns the copies lacking."""
        needed = count_copies(new.values())
        lacking = [(n, host) for n, place in new.items() for host in place.hosts if self._idle[host] < needed[host]]
        if not lacking:
            self.places |= new
            self.steps += [Create(number, place) for number, place in new.items()]
        return lacking


def _less(hosts: Sequence[str], others: Sequence[str]) -> list[str]:
    return list((Counter(hosts) - Counter(others)).elements())


def _without(place: Place, host: str) -> Place:
    return Place(place.primary, tuple(_less(place.replicas, [host])))
