"""Forms one cluster from new, empty servers. Slots are assigned last, so no data arrives before all the copies.

If it is interrupted, running it again does what is left.
"""

from collections.abc import Sequence

from seawall.cluster.inspect import health
from seawall.cluster.placement.slots import first_ranges
from seawall.cluster.remote import TIMEOUT_S, Remote, ignoring_plain_error
from seawall.cluster.supervise import label

INTRODUCTIONS = 32
"""How many servers a new one is introduced to directly. Gossip alone would take seconds."""

Shard = Sequence[Remote]
"""The servers that hold copies of the same slots, the primary first."""


async def form(shards: Sequence[Shard]) -> None:
    """Shares the slots evenly among servers that have been started, and returns when the cluster is healthy."""
    servers = [server for shard in shards for server in shard]
    await health.wait_for(health.silent, servers)
    for epoch, server in enumerate(servers, 1):  # equal epochs, too, take seconds to settle
        with ignoring_plain_error():  # it has an epoch already
            await server.call("CLUSTER", "SET-CONFIG-EPOCH", epoch, timeout=TIMEOUT_S)
    for index, server in enumerate(servers):
        await introduce(server, servers[:index])
    await health.wait_for(_not_yet_met, servers)
    for primary, *replicas in shards:
        primary_id = await primary.call("CLUSTER", "MYID", timeout=TIMEOUT_S)
        for replica in replicas:
            await replica.call("CLUSTER", "REPLICATE", primary_id, timeout=TIMEOUT_S)
    for (primary, *_), slots in zip(shards, first_ranges(len(shards)), strict=True):
        if not any(member.owns(slots[0]) for member in await primary.members()):
            await primary.call("CLUSTER", "ADDSLOTSRANGE", slots[0], slots[-1], timeout=TIMEOUT_S)
    await health.wait_for(health.unhealthy, servers)


async def introduce(server: Remote, others: Sequence[Remote]) -> None:
    """Makes `server` meet the others, and so join their cluster."""
    async with server.connected() as connection:
        if await label.read(connection):
            await connection.call("ACL", "SETUSER", "default", "+psync", "+sync")  # config.py says why it lacks them
        for other in others[:INTRODUCTIONS]:
            await connection.call("CLUSTER", "MEET", *other.endpoint, timeout=TIMEOUT_S)


async def _not_yet_met(servers: Sequence[Remote]) -> str | None:
    for server in servers:
        view = await server.view()
        for other in servers:
            if other.endpoint not in view or view[other.endpoint].doubted:
                return f"{server} has not met {other}"
    return None
