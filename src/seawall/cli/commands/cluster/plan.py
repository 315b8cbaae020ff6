"""`seawall cluster plan`: where a new cluster's copies would go. It needs no server."""

import msgspec

from seawall.cli.commands.cluster import options
from seawall.cluster import topology
from seawall.cluster.placement import planner, rules


def plan(
    hosts: options.Hosts = None,
    shards: options.Shards = None,
    replicas: options.Replicas = None,
    reserve: options.Reserve = None,
    file: options.Topology = None,
    dev: options.Dev = False,
    json: options.Json = False,
) -> None:
    """Show where a new cluster's primaries and replicas would go."""
    requested = topology.load(file, hosts, shards, replicas, reserve or (), dev)
    places = planner.plan(problem := requested.problem())
    breaches = rules.breaches(problem, places, places, requested.dev)
    if json:
        print(msgspec.json.encode({"shards": [place._asdict() for place in places], "breaches": breaches}).decode())
    else:
        from seawall.cli.commands.cluster import tables

        tables.show(tables.of_plan(problem, places), breaches)
