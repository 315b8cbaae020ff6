"""Restarts servers that die: with backoff, and a primary only once it has been replaced or nothing can replace it."""

import asyncio
import logging
from collections.abc import Sequence
from time import monotonic

from seawall.cluster.config import VALIDITY_FACTOR
from seawall.cluster.server import Server
from seawall.cluster.succession import Witness, awaits_successor
from seawall.errors import Error

FIRST_DELAY = 0.1
LONGEST_DELAY = 30.0
"""A server that stays up for this long starts again from the first delay."""

_LOOK_EVERY = 0.1

log = logging.getLogger("seawall.cluster")


class Supervisor:
    def __init__(self, servers: Sequence[Server], node_timeout: float) -> None:
        self._servers = servers
        # By then its replicas have been without it for too long to stand.
        self._longest_election = (VALIDITY_FACTOR + 2) * node_timeout + 2

    async def run(self) -> None:
        """Until it is cancelled. It leaves the servers running."""
        async with asyncio.TaskGroup() as group:
            for server in self._servers:
                group.create_task(self._keep_up(server))

    async def _keep_up(self, server: Server) -> None:
        delay = FIRST_DELAY
        while True:
            started = monotonic()
            while server.running:
                await asyncio.sleep(_LOOK_EVERY)
            log.warning("%s", server.why_ended())
            if monotonic() - started > LONGEST_DELAY:
                delay = FIRST_DELAY
            while True:
                await asyncio.sleep(delay)
                delay = min(2 * delay, LONGEST_DELAY)
                await self._wait_for_successor(server)
                try:
                    server.require_data()
                    server.start()
                    break
                except Error as error:
                    log.error("%s", error)
            log.info("restarted the server %s", server)

    async def _wait_for_successor(self, dead: Server) -> None:
        deadline = monotonic() + self._longest_election
        if await self._awaits_successor(dead):
            log.info("keeping the primary %s down until a replica has replaced it", dead)
            while await self._awaits_successor(dead):
                if monotonic() > deadline:
                    log.warning("no replica has replaced the primary %s in %g s", dead, self._longest_election)
                    return
                await asyncio.sleep(_LOOK_EVERY)

    async def _awaits_successor(self, dead: Server) -> bool:
        witnesses = await asyncio.gather(*map(_ask, self._servers))
        answers = zip(self._servers, witnesses, strict=True)
        return awaits_successor(dead.endpoint, {server.endpoint: said for server, said in answers if server.running})


async def _ask(server: Server) -> Witness | None:
    if not server.running:
        return None
    try:
        never_synced = (await server.info("replication")).get("master_link_down_since_seconds") == "-1"
        return Witness(await server.view(), not never_synced)
    except Error:
        return None
