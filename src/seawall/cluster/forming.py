"""Makes one cluster of new, empty servers."""

from collections.abc import Sequence
from itertools import combinations

from seawall.cluster import health
from seawall.cluster.members import SLOTS
from seawall.cluster.server import Server

Shard = Sequence[Server]
"""The servers that hold copies of the same slots, the primary first."""


async def form(shards: Sequence[Shard]) -> None:
    """Shares the slots evenly among servers that have been started, and returns when the cluster is healthy."""
    servers = [server for shard in shards for server in shard]
    await health.wait_for(health.silent, servers)
    # Left to themselves, servers take seconds to settle equal epochs and to hear of each other by gossip.
    for epoch, server in enumerate(servers, 1):
        await server.call("CLUSTER", "SET-CONFIG-EPOCH", epoch, timeout=health.PATIENCE)
    for index, (primary, *_) in enumerate(shards):
        first, end = SLOTS * index // len(shards), SLOTS * (index + 1) // len(shards)
        await primary.call("CLUSTER", "ADDSLOTSRANGE", first, end - 1, timeout=health.PATIENCE)
    for one, other in combinations(servers, 2):
        await one.call("CLUSTER", "MEET", *other.endpoint, timeout=health.PATIENCE)
    await health.wait_for(_strangers, servers)
    for primary, *replicas in shards:
        primary_id = await primary.call("CLUSTER", "MYID", timeout=health.PATIENCE)
        for replica in replicas:
            await replica.call("CLUSTER", "REPLICATE", primary_id, timeout=health.PATIENCE)
    await health.wait_for(health.unhealthy, servers)


async def _strangers(servers: Sequence[Server]) -> str | None:
    for server in servers:
        view = await server.view()
        for other in servers:
            if other.endpoint not in view or view[other.endpoint].doubted:
                return f"{server} has not met {other}"
    return None
