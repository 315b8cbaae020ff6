"""Keeps hot and large shards apart, using only changes that keep every earlier rule as well as before.

Measurements are noisy, so a change is made only if it gains much. An even cluster is then left alone.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from seawall.base.limits import MIB
from seawall.cluster.placement.model import Place, Problem, Shard, count_primaries

OVER_MEAN = 1.25
"""A host is overloaded if it has more than this multiple of the mean."""
GAIN = 0.1
"""A change must take this share off an overloaded host, without raising another host above the result."""
TRIED = 4
"""How many of an overloaded host's heaviest shards are considered for a change."""
MAX_CHANGES = 200

Change = dict[int, Place]
"""New places for some shards, by their numbers."""


class Measure(NamedTuple):
    """A quantity to spread: how much a shard has, which hosts bear it, and the least gain that is worth a change."""

    of: Callable[[Shard], float]
    on: Callable[[Place], Sequence[str]]
    least_gain: float


LOAD = Measure(lambda shard: shard.load, lambda place: (place.primary,), 0.02)
SIZE = Measure(lambda shard: shard.size, lambda place: place.hosts, 256 * MIB)


def totals(problem: Problem, places: Sequence[Place], measure: Measure) -> dict[str, float]:
    """The measure's total for each host."""
    found: dict[str, float] = defaultdict(float, dict.fromkeys(problem.zones, 0.0))
    for shard, place in zip(problem.shards, places, strict=True):
        for host in measure.on(place):
            found[host] += measure.of(shard)
    return found


def overfull(by_host: Mapping[str, float], measure: Measure) -> Iterator[tuple[str, float]]:
    """Yields the overloaded hosts, worst first, each with the most that a change may leave on any host it affects."""
    mean = sum(by_host.values()) / len(by_host)
    for host in sorted(by_host, key=lambda host: -by_host[host]):
        if (amount := by_host[host]) > max(OVER_MEAN * mean, measure.least_gain):
            yield host, amount - max(GAIN * amount, measure.least_gain)


def rebalance_load(problem: Problem, places: Sequence[Place], may_trade: bool) -> list[Place]:
    """Improves `places` greedily. It swaps roles, and with `may_trade` also lets two shards exchange their hosts."""
    places, beyond_help = list(places), set[tuple[Measure, str]]()
    for _ in range(MAX_CHANGES):
        search = _Search(problem, places, may_trade)
        # Hosts that could not be unloaded are skipped until the end, when other changes may have made it possible.
        if not (change := search.find(beyond_help) or search.find(beyond_help := set())):
            break
        for number, place in change.items():
            places[number] = place
    return places


class _Search:
    """Looks for one change that unloads an overloaded host."""

    def __init__(self, problem: Problem, places: Sequence[Place], may_trade: bool) -> None:
        self._shards, self._places, self._may_trade = problem.shards, places, may_trade
        self._hosts, self._counts = problem.zones, count_primaries(places)
        self._totals = {measure: totals(problem, places, measure) for measure in (LOAD, SIZE)}
        self._free = [n for n, shard in enumerate(problem.shards) if shard.pinned != places[n].primary]
        self._led: dict[str, list[int]] = defaultdict(list)
        for number in sorted(self._free, key=lambda number: self._shards[number].load):
            self._led[places[number].primary].append(number)

    def find(self, beyond_help: set[tuple[Measure, str]]) -> Change | None:
        for measure in (LOAD, SIZE):
            for host, limit in overfull(self._totals[measure], measure):
                if (measure, host) not in beyond_help and (change := self._unload(measure, host, limit)):
                    return change
                beyond_help.add((measure, host))
        return None

    def _unload(self, measure: Measure, host: str, limit: float) -> Change | None:
        there = [number for number in self._free if host in measure.on(self._places[number])]
        heaviest = sorted(there, key=lambda number: -measure.of(self._shards[number]))[:TRIED]
        for ways in [self._swaps] * (measure is LOAD) + [self._trades] * self._may_trade:
            peaks = ((self._peak(change, measure, host), change) for number in heaviest for change in ways(number))
            good = [
                (peak, change) for peak, change in peaks if peak <= limit and self._overloads_nothing(change, measure)
            ]
            if good:
                least = min(peak for peak, _ in good)
                return min((change for peak, change in good if peak <= least * (1 + GAIN)), key=self._cost)
        return None

    def _swaps(self, number: int) -> Iterator[Change]:
        """Yields chains of role swaps that end at the first host, or at one that has one primary fewer."""
        start = self._places[number].primary
        for first in self._places[number].replicas:
            chains, seen = deque([(first, {number: self._places[number].led_by(first)})]), {first}
            while chains and first != start and first in self._hosts:
                host, chain = chains.popleft()
                if host == start or self._counts[host] == self._counts[start] - 1:
                    yield chain
                for other in self._led[host] if host != start else ():
                    for onward in self._places[other].replicas:
                        if onward not in seen and onward in self._hosts:
                            seen.add(onward)
                            chains.append((onward, chain | {other: self._places[other].led_by(onward)}))

    def _trades(self, number: int) -> Iterator[Change]:
        """Yields the changes in which this shard and another exchange all their hosts."""
        for other in self._free:
            if self._shards[other].copies == self._shards[number].copies:
                yield {number: self._places[other], other: self._places[number]}

    def _after(self, change: Change, measure: Measure) -> dict[str, float]:
        before, after = self._totals[measure], dict[str, float]()
        for number, place in change.items():
            for hosts, sign in ((measure.on(self._places[number]), -1), (measure.on(place), 1)):
                for host in hosts:
                    after[host] = after.get(host, before[host]) + sign * measure.of(self._shards[number])
        return after

    def _peak(self, change: Change, measure: Measure, unloaded: str) -> float:
        """The highest total, after the change, among the unloaded host and the hosts that gain."""
        before = self._totals[measure]
        return max(
            n for host, n in self._after(change, measure).items() if host == unloaded or n > before[host] * 1.001
        )

    def _overloads_nothing(self, change: Change, measure: Measure) -> bool:
        """Whether a change for size leaves the CPU load acceptable.

        Otherwise the two measures could undo each other.
        """
        before = self._totals[LOAD]
        calm = max(OVER_MEAN * sum(before.values()) / len(before), LOAD.least_gain)
        return measure is LOAD or all(n <= max(before[host], calm) for host, n in self._after(change, LOAD).items())

    def _cost(self, change: Change) -> tuple[int, int]:
        return sum(len(set(place.hosts) - set(self._places[n].hosts)) for n, place in change.items()), len(change)
