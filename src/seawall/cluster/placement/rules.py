"""Says in plain words how a placement breaks the rules."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct

from seawall.base.quantities import format_size
from seawall.cluster.placement import load_rebalancing
from seawall.cluster.placement.model import Place, Problem, count_copies, count_primaries, score


class Breach(Struct, frozen=True):
    """One way in which a cluster breaks a rule, with a sentence for the operator."""

    rule: str
    unsafe: bool
    """Whether a single fault could lose data or stop the cluster, or has already."""
    text: str


def breaches(problem: Problem, places: Sequence[Place], best: Sequence[Place], dev: bool) -> list[Breach]:
    """Lists how `places` breaks the rules. Unevenness is listed only if the `best` placement is more even."""
    return [*_of_shards(problem, places, dev), *_of_majority(problem, places), *_of_spread(problem, places, best)]


def _of_shards(problem: Problem, places: Sequence[Place], dev: bool) -> Iterator[Breach]:
    for number, (shard, place) in enumerate(zip(problem.shards, places, strict=True)):
        if not dev:
            if not place.replicas:
                yield Breach(
                    "copies", True, f"Shard {number} has no working replica, so it is lost with {place.primary}"
                )
            for host, count in Counter(place.hosts).items():
                if count > 1:
                    yield Breach("hosts", True, f"Shard {number} has {count} copies on the host {host}")
            if problem.shared_zones(place.hosts, shard.copies):
                ((zone, count),) = Counter(problem.zones.get(host, host) for host in set(place.hosts)).most_common(1)
                yield Breach("zones", True, f"Shard {number} has {count} copies in the zone {zone}")
        if 1 < len(place.hosts) < shard.copies:
            yield Breach("copies", False, f"Shard {number} has {len(place.hosts)} working copies, of {shard.copies}")
        if shard.pinned not in (None, place.primary):
            text = f"The primary of shard {number} is reserved for {shard.pinned}, and is on {place.primary}"
            yield Breach("reservations", False, text)


def _of_majority(problem: Problem, places: Sequence[Place]) -> Iterator[Breach]:
    hopeless = problem.most_primaries * len(problem.hosts) < len(places)
    remedy = "it needs three hosts or more" if len(problem.hosts) < 3 else "it needs more shards or hosts"
    for host, count in count_primaries(places).items():
        if count > problem.most_primaries:
            text = f"The host {host} has {count} of the {len(places)} primaries, so its loss would stop failover"
            yield Breach("majority", True, text + f"; no placement avoids that, and {remedy}" * hopeless)


def _of_spread(problem: Problem, places: Sequence[Place], best: Sequence[Place]) -> Iterator[Breach]:
    now, then = score(problem, places), score(problem, best)
    if count_copies(places).total() == count_copies(best).total() and now.uneven_copies > then.uneven_copies:
        yield _uneven("copies", problem, count_copies(places))
    if now.uneven_primaries > then.uneven_primaries:
        yield _uneven("primaries", problem, count_primaries(places))
    for measure in (load_rebalancing.LOAD, load_rebalancing.SIZE):
        amounts, better = (load_rebalancing.totals(problem, each, measure) for each in (places, best))
        mean = sum(amounts.values()) / len(amounts)
        for host, limit in load_rebalancing.overfull(amounts, measure):
            if better[host] <= limit and measure is load_rebalancing.LOAD:
                yield hot(host, amounts[host], mean)
            elif better[host] <= limit:
                text = f"The host {host} holds {format_size(amounts[host])}, and the mean is {format_size(mean)}"
                yield Breach("bytes", False, text)


def hot(host: str, load: float, mean: float) -> Breach:
    return Breach("load", False, f"The primaries on {host} take {load:.0%} of a core, and the mean is {mean:.0%}")


def _uneven(what: str, problem: Problem, counts: Mapping[str, int]) -> Breach:
    fewest, *_, most = sorted(problem.zones.keys() | counts.keys(), key=lambda host: (counts[host], host))
    return Breach(
        f"even {what}", False, f"The {what} are uneven: {most} has {counts[most]}, and {fewest} {counts[fewest]}"
    )
