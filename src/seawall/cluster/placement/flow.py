"""Assigns each shard's copies to hosts at the least cost, as a flow from shards, through zones, to hosts.

This is min-cost flow, which HiGHS solves as a linear program. Its matrix is totally unimodular, so the simplex method
returns integers.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from itertools import chain
from typing import NamedTuple

from seawall.errors import Invalid


class Demand(NamedTuple):
    """One shard's need: how many copies to place, and what each host would cost."""

    copies: int
    options: Mapping[str, Sequence[int]]
    """For each host, the cost of a first copy there, of a second, and so on."""
    per_zone: int = 0
    crowding: int = 0
    """The cost of each copy in a zone beyond `per_zone`. With 0, zones do not matter."""


def require_solver() -> None:
    """Raises `Invalid`, saying what to install, if HiGHS is missing. Call it before changing anything."""
    if not find_spec("highspy"):
        raise Invalid("planning a cluster needs the extra `cluster`: install it with `pip install 'seawall[cluster]'`")


def solve(demands: Sequence[Demand], levels: Mapping[str, Sequence[int]], zones: Mapping[str, str]) -> list[list[str]]:
    """Returns the hosts that are chosen for each demand. Raises `Invalid` if the hosts have too little room.

    `levels` has, for each host, the cost of its first copy of any shard, of its second, and so on. They must not fall.
    """
    require_solver()
    told_apart = 2 * sum(demand.copies for demand in demands) // len(levels) + 2
    while True:  # most levels are never reached, so merging them keeps the program small
        chosen = _solve(demands, levels, zones, told_apart)
        if (most := max(Counter(chain.from_iterable(chosen)).values())) <= told_apart + 1:
            return chosen
        told_apart = max(most, 4 * told_apart)


def _solve(
    demands: Sequence[Demand], levels: Mapping[str, Sequence[int]], zones: Mapping[str, str], told_apart: int
) -> list[list[str]]:
    """Solves with each host's first `told_apart` levels priced separately, and all later ones at a single price."""
    import highspy  # only the extra `cluster` installs it

    low: list[float] = [0.0] * len(levels)
    high = list(low)
    host_rows = {host: row for row, host in enumerate(levels)}
    costs: list[float] = []
    bounds: list[float] = []
    starts: list[int] = []
    rows: list[int] = []
    signs: list[float] = []

    def add_row(least: float, most: float) -> int:
        low.append(least)
        high.append(most)
        return len(low) - 1

    def add_column(cost: int, bound: int, sign: int, *in_rows: int) -> None:
        costs.append(cost)
        bounds.append(bound)
        starts.append(len(rows))
        rows.extend(in_rows)
        signs.extend([sign] * len(in_rows))

    arcs: list[tuple[int, str]] = []
    slacks: list[tuple[Demand, int]] = []
    for number, demand in enumerate(demands):
        own = add_row(demand.copies, demand.copies)
        crowded = dict.fromkeys(zones[host] for host in demand.options) if demand.crowding else {}
        zone_rows = {zone: (add_row(-highspy.kHighsInf, demand.per_zone),) for zone in crowded}
        slacks += [(demand, row) for (row,) in zone_rows.values()]
        for host, prices in demand.options.items():
            for price in prices:
                arcs.append((number, host))
                add_column(price, 1, 1, host_rows[host], own, *zone_rows.get(zones[host], ()))
    for demand, row in slacks:
        add_column(demand.crowding, demand.copies, -1, row)
    for host, prices in levels.items():
        for level, price in enumerate(prices[: told_apart + 1]):
            add_column(price, 1 if level < told_apart else len(prices) - level, -1, host_rows[host])

    solver = highspy.Highs()  # type: ignore[no-untyped-call]
    solver.silent()
    solver.setOptionValue("presolve", "off")  # it finds nothing in a flow, slowly
    solver.setOptionValue("solver", "simplex")
    solver.addRows(len(low), low, high, 0, [], [], [])
    solver.addCols(len(costs), costs, [0] * len(costs), bounds, len(rows), starts, rows, signs)
    solver.run()
    if solver.getModelStatus() != highspy.HighsModelStatus.kOptimal:
        raise Invalid("the hosts have too few servers for the shards' copies")
    chosen: list[list[str]] = [[] for _ in demands]
    for (number, host), amount in zip(arcs, solver.getSolution().col_value, strict=False):
        if amount > 0.5:
            chosen[number].append(host)
    return chosen
