"""Places each shard's copies, and chooses its primary. docs/placement.md gives the rules, in order of priority.

One min-cost flow places the copies, and a second chooses primaries among them. Breaking a rule costs more than all the
later rules could gain. If reservations or zones leave no good choice of primaries, the primaries are placed first
instead.
"""

from collections.abc import Mapping, Sequence
from math import ceil

from seawall.cluster.placement import flow
from seawall.cluster.placement.load_rebalancing import rebalance_load
from seawall.cluster.placement.model import Place, Problem, Shard, count_primaries, score

_KEEP_PRIMARY, _KEEP_REPLICA, _SCATTERED, _MOVE = 0, 1, 9, 10


def plan(problem: Problem, move_copies: bool = True) -> list[Place]:
    """Returns a place for each shard. Without `move_copies`, the copies stay where they are and only roles change."""
    if not move_copies:
        held = [shard.place.hosts if shard.place else () for shard in problem.shards]
        return rebalance_load(problem, _Flows(problem).led(held), may_trade=False)
    flows = _Flows(problem)
    places = flows.led(flows.copies([shard.pinned for shard in problem.shards]))
    if not _led_as_well_as_can_be(problem, places):
        other = flows.led(flows.copies(flows.any_primaries()))
        places = min(places, other, key=lambda each: (score(problem, each), moves(problem, each)))
    return rebalance_load(problem, places, may_trade=True)


def moves(problem: Problem, places: Sequence[Place]) -> tuple[int, int]:
    """What reaching `places` would cost: how many copies must be made, and how many primaries change hosts."""
    pairs = [(shard.place, place) for shard, place in zip(problem.shards, places, strict=True) if shard.place]
    return (
        sum(len(set(new.hosts) - set(old.hosts)) for old, new in pairs),
        sum(old.primary != new.primary for old, new in pairs),
    )


def _led_as_well_as_can_be(problem: Problem, places: Sequence[Place]) -> bool:
    """Whether every reservation is kept, and no other primary would be better off on the host that has the fewest."""
    counts = count_primaries(places)
    fewest = min(counts[host.name] for host in problem.hosts)
    return all(
        counts[place.primary] <= fewest + 1 if shard.pinned is None else place.primary == shard.pinned
        for shard, place in zip(problem.shards, places, strict=True)
    ) and max(counts.values()) <= max(problem.most_primaries, fewest + 1)


class _Flows:
    """Builds and solves the flows for one problem, with costs that rank the rules."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self._names = problem, [host.name for host in problem.hosts]
        # Any improvement is a cycle in the flow, which visits each host once and changes the counts of at most two.
        longest = len(problem.hosts) + 1
        self._even = (_MOVE + 2) * longest
        self._reserved = self._even * (sum(shard.copies for shard in problem.shards) + 2)
        reservations = sum(shard.pinned is not None for shard in problem.shards)
        self._half = self._reserved * (min(reservations, longest) + 1)
        self._zone = self._reserved * (longest + 1)

    def copies(self, wanted: Sequence[str | None]) -> list[list[str]]:
        """Chooses each shard's hosts. Where it can, it includes the shard's host in `wanted`."""
        problem, demands = self._problem, []
        limited = any(host.servers is not None for host in problem.hosts)
        zoned = 1 < problem.zone_count < len(problem.hosts)
        sharing = self._zone * min(len(problem.hosts) + 1, 16)
        for number, (shard, first) in enumerate(zip(problem.shards, wanted, strict=True)):
            prices = self._prices(number, shard, shard.copies)
            if first in prices:
                prices[first] -= self._reserved
            options: dict[str, Sequence[int]] = {host: (price,) for host, price in prices.items()}
            if limited or shard.copies > len(problem.hosts):
                held = shard.place.hosts if shard.place else ()
                for host, price in prices.items():
                    more = range(1, shard.copies)
                    options[host] = price, *(n * sharing + _MOVE * (held.count(host) <= n) for n in more)
            crowding = 0 if not zoned else self._zone if problem.zone_count >= shard.copies else 1
            demands.append(flow.Demand(shard.copies, options, ceil(shard.copies / problem.zone_count), crowding))
        each = 1 if not limited else max(shard.copies for shard in problem.shards)
        most = max(len(demands) * each, ceil(sum(demand.copies for demand in demands) / len(problem.hosts)))
        levels = {
            h.name: range(0, self._even * (most if h.servers is None else h.servers), self._even) for h in problem.hosts
        }
        return flow.solve(demands, levels, problem.zones)

    def any_primaries(self) -> list[str]:
        """Chooses each shard's primary from all hosts, before any copies are placed."""
        return self._primaries([self._prices(number, shard, 1) for number, shard in enumerate(self._problem.shards)])

    def led(self, copies: Sequence[Sequence[str]]) -> list[Place]:
        """Chooses each shard's primary from the hosts of its copies."""
        prices = []
        for number, (shard, hosts) in enumerate(zip(self._problem.shards, copies, strict=True)):
            now = shard.place.primary if shard.place else self._names[number % len(self._names)]
            usable = [host for host in hosts if host in self._problem.zones]
            prices.append({host: _KEEP_PRIMARY if host == now else _KEEP_REPLICA for host in usable})
        primaries = self._primaries(prices)
        return [Place(hosts[0], tuple(hosts[1:])).led_by(host) for hosts, host in zip(copies, primaries, strict=True)]

    def _primaries(self, prices: Sequence[Mapping[str, int]]) -> list[str]:
        problem = self._problem
        demands = [
            flow.Demand(1, {host: (price - self._reserved * (host == shard.pinned),) for host, price in own.items()})
            for shard, own in zip(problem.shards, prices, strict=True)
        ]
        offers = count_primaries(Place(host, ()) for own in prices for host in own)
        levels = {
            host.name: [
                self._even * count + self._half * (count >= problem.most_primaries)
                for count in range(offers[host.name] if host.servers is None else min(offers[host.name], host.servers))
            ]
            for host in problem.hosts
        }
        return [host for (host,) in flow.solve(demands, levels, problem.zones)]

    def _prices(self, number: int, shard: Shard, copies: int) -> dict[str, int]:
        """The cost of a copy on each host. Staying put is cheapest.

        New copies are scattered, so that a lost host's primaries fail over to many hosts and not all to one.
        """
        names, prices = self._names, dict.fromkeys(self._names, _MOVE)
        for copy in range(copies):
            ahead = copy and 1 + (number // len(names) + copy - 1) % max(1, len(names) - 1)
            prices[names[(number + ahead) % len(names)]] = _SCATTERED
        for host in reversed(shard.place.hosts if shard.place else ()):
            if host in prices and shard.place:
                prices[host] = _KEEP_PRIMARY if host == shard.place.primary else _KEEP_REPLICA
        return prices
