"""Chooses which slots to move: to share them evenly among a new number of shards, or to separate hot ones."""

from collections.abc import Collection, Iterable, Mapping
from itertools import groupby

from seawall.cluster.placement.load_rebalancing import GAIN, LOAD, overfull
from seawall.cluster.placement.model import SLOTS
from seawall.cluster.placement.steps import MoveSlots

AT_ONCE = 1024
SLACK = 32
"""Shards within this many slots of an equal share count as even, so that moves of hot slots are not undone."""
MAX_HOT_MOVES = 16


def first_ranges(shards: int) -> list[range]:
    """The slots of each shard of a new cluster."""
    return [range(SLOTS * number // shards, SLOTS * (number + 1) // shards) for number in range(shards)]


def as_ranges(slots: Iterable[int]) -> list[range]:
    runs = ([slot for _, slot in run] for _, run in groupby(enumerate(sorted(slots)), lambda pair: pair[1] - pair[0]))
    return [range(run[0], run[-1] + 1) for run in runs]


def even_out(owned: Mapping[int, Collection[int]], kept: Collection[int], fixed: Collection[int]) -> list[MoveSlots]:
    """The moves that share all slots among the `kept` shards. A shard gives its highest first, but no `fixed` slot."""
    by_size = sorted(kept, key=lambda number: -len(owned[number]))
    shares = {number: SLOTS // len(kept) + (rank < SLOTS % len(kept)) for rank, number in enumerate(by_size)}
    slack = min(SLACK, SLOTS // len(kept) // 2)
    if all(abs(len(slots) - shares.get(n, 0)) <= (slack if n in shares else 0) for n, slots in owned.items()):
        return []
    room = {number: shares[number] - len(owned[number]) for number in kept}
    steps = []
    for old, slots in owned.items():
        movable = sorted(slot for slot in slots if slot not in fixed)
        given = movable[max(0, len(movable) - len(slots) + shares.get(old, 0)) :]
        for new in kept:
            while given and room[new] > 0:
                some = given[-min(room[new], AT_ONCE) :]
                del given[-len(some) :]
                room[new] -= len(some)
                steps += [MoveSlots(span, old, new) for span in reversed(as_ranges(some))]
    return steps


def part_hot(
    loads: Mapping[int, Mapping[int, float]],
    shard_loads: Mapping[int, float],
    primaries: Mapping[int, str],
    hosts: Collection[str],
) -> list[MoveSlots]:
    """The moves of hot slots from overloaded hosts to the least loaded one.

    `loads` has, for each shard, the slots that may move and the cores that each uses.
    """
    left, shard_loads = {number: dict(slots) for number, slots in loads.items()}, dict(shard_loads)
    steps: list[MoveSlots] = []
    while len(steps) < MAX_HOT_MOVES:
        by_host = dict.fromkeys(hosts, 0.0)
        for number, host in primaries.items():
            by_host[host] = by_host.get(host, 0) + shard_loads[number]
        new = min(primaries, key=lambda number: (by_host[primaries[number]], shard_loads[number]))
        coolest = by_host[primaries[new]]
        options = (
            sorted(
                (peak, slot, number)
                for number in primaries
                for slot, load in (left[number].items() if primaries[number] == host else ())
                if load >= GAIN * by_host[host] and (peak := max(by_host[host] - load, coolest + load)) <= limit
            )
            for host, limit in overfull(by_host, LOAD)
        )
        if not (best := next(filter(None, options), None)):
            break
        _, slot, old = best[0]
        load = left[old].pop(slot)
        shard_loads[old] -= load
        shard_loads[new] += load
        steps.append(MoveSlots(range(slot, slot + 1), old, new, f", as it takes {load:.0%} of a core"))
    return steps
