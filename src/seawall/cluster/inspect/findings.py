"""Everything that is wrong with a running cluster, in plain words. No I/O."""

from collections.abc import Iterator

from seawall.base.limits import MIB
from seawall.base.quantities import format_size
from seawall.cluster.inspect.survey import Survey
from seawall.cluster.placement import load_rebalancing, planner, rules
from seawall.cluster.placement.rules import Breach
from seawall.cluster.rebalance.proposal import hot_slots
from seawall.cluster.rebalance.situation import Situation

FAR_BEHIND_BYTES = 16 * MIB


def findings(situation: Situation) -> list[Breach]:
    """Every way in which the cluster breaks the rules, with the unsafe ones first."""
    survey = situation.survey
    problem = situation.problem(range(len(survey.shards)))
    places = [shard.place for shard in survey.shards]
    best = planner.plan(problem) if all(shard.primary.up for shard in survey.shards) else places
    found = [*_of_servers(survey), *rules.breaches(problem, places, best, situation.topology.dev)]
    found += [] if situation.topology.dev else _of_elections(survey)
    for number, place in enumerate(places):
        if problem.shards[number].copies <= len(place.hosts) < situation.copies() and place.replicas:
            text = f"Shard {number} has {len(place.hosts)} working copies, of {situation.copies()}"
            found.append(Breach("copies", False, text))
    if not any(breach.rule == "load" for breach in found):
        loads = load_rebalancing.totals(problem, places, load_rebalancing.LOAD)
        for host in sorted({places[move.old].primary for move in hot_slots(situation, dict(enumerate(places)))}):
            found.append(rules.hot(host, loads[host], sum(loads.values()) / len(loads)))
    return sorted(found, key=lambda breach: not breach.unsafe)


def _of_elections(survey: Survey) -> Iterator[Breach]:
    """Reports replicas that may not be elected. They do not count as copies, since no failover can use them."""
    for number, shard in enumerate(survey.shards):
        barred = [replica for replica in shard.replicas if replica.works and not replica.may_stand]
        has_heir = any(replica.may_stand and replica.host != shard.primary.host for replica in shard.replicas)
        for replica in barred:
            text = f"The replica {replica} is no copy of shard {number}, as it has cluster-replica-no-failover on"
            yield Breach("promotion", not has_heir, text)


def _of_servers(survey: Survey) -> Iterator[Breach]:
    if survey.uncovered:
        yield Breach("slots", True, f"{survey.uncovered:,} slots belong to no shard")
    for mark in survey.open_slots:
        owner = survey.owner(mark.slot)
        if owner in (survey.group_of([mark.source]), survey.group_of([mark.target])):
            yield Breach("slots", False, f"Slot {mark.slot} is half moved; `balance --apply` finishes that")
        else:
            text = f"Slot {mark.slot} has a stale mark, which can make Valkey delete its keys"
            yield Breach("slots", True, text + "; `balance --apply` clears it")
    for number, shard in enumerate(survey.shards):
        if not shard.primary.up:
            yield Breach("down", True, f"The primary of shard {number}, {shard.primary}, is down")
        for replica in shard.replicas:
            if replica.syncing:
                yield Breach("lag", False, f"The replica {replica} does not have the data of shard {number} yet")
            elif replica.up and (lag := shard.lag(replica)) > FAR_BEHIND_BYTES:
                yield Breach("lag", False, f"The replica {replica} is {format_size(lag)} behind shard {number}")
    down = [server for server in survey.servers.values() if not server.up and server not in survey.ghosts]
    for host in survey.zones:
        if host in survey.down_hosts:
            yield Breach("down", False, f"The host {host} is down")
        else:
            yield from (Breach("down", False, f"The server {server} is down") for server in down if server.host == host)
