"""Restarts servers that die: with backoff, and a primary only once it has been replaced or nothing can replace it."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from time import monotonic

from seawall.base import backoff
from seawall.base.polling import Poll
from seawall.cluster.remote import Remote
from seawall.cluster.supervise.config import VALIDITY_FACTOR
from seawall.cluster.supervise.server import Server
from seawall.cluster.supervise.succession import Running, Witness, awaits_successor, choose_heir, is_still_primary
from seawall.engine.valkey.net.address import Endpoint
from seawall.engine.valkey.net.connection import NobodyThere
from seawall.errors import Error

FIRST_DELAY_S = 0.1
LONGEST_DELAY_S = 30.0
"""A server that stays up for this long starts again from the first delay."""

_LOOK_EVERY_S = 0.1

log = logging.getLogger("seawall.cluster")


class Supervisor:
    """Keeps servers running."""

    def __init__(self, node_timeout: float) -> None:
        # After this long, a dead primary's replicas have been out of touch too long to be elected.
        self._longest_election = (VALIDITY_FACTOR + 2) * node_timeout + 2
        self._ask_every = max(_LOOK_EVERY_S, node_timeout / 8)

    async def run(self, servers: Sequence[Server]) -> None:
        """Keeps these running servers up until it is cancelled. It does not stop them."""
        async with asyncio.TaskGroup() as group:
            for server in servers:
                group.create_task(self.keep_up(server))

    async def keep_up(self, server: Server) -> None:
        attempt = -1  # the very first start has no delay
        while True:
            started = monotonic()
            await Poll(_LOOK_EVERY_S).until(lambda: not server.running)
            if again := server.process is not None:
                log.warning("%s", server.why_ended())
                attempt = 0 if monotonic() - started > LONGEST_DELAY_S else max(attempt, 0)
            while not server.running:
                await asyncio.sleep(backoff.doubled(attempt, FIRST_DELAY_S, LONGEST_DELAY_S) if attempt >= 0 else 0)
                attempt += 1
                await self._wait_for_successor(server)
                try:
                    if server.remembered() or server.has_data:
                        server.require_data()
                    server.start()
                    break
                except Error as error:
                    log.error("%s", error)
            log.info("%s the server %s", "restarted" if again else "started", server)

    async def _wait_for_successor(self, dead: Server) -> None:
        """Returns once it is safe to restart the server. If no election is possible, it promotes a replica itself."""
        running = await _ask_others(dead)
        if awaits_successor(dead.endpoint, running):
            log.info("keeping the primary %s down until a replica has replaced it", dead)
            running = await self._wait_while(awaits_successor, dead)
        if heir := choose_heir(dead.endpoint, running, dead.since_last_write_s() + self._longest_election):
            log.warning("no election can replace the primary %s: promoting %s, its most current replica", dead, heir)
            try:
                await Remote(heir, dead.address).call("CLUSTER", "FAILOVER", "TAKEOVER")
            except Error as error:  # it may have been promoted all the same
                log.warning("%s", error)
            await self._wait_while(is_still_primary, dead)

    async def _wait_while(self, holds: Callable[[Endpoint, Running], bool], dead: Server) -> Running:
        """Waits no longer than an election can take, and returns the other servers' last answers."""
        poll = Poll(self._ask_every, self._longest_election)
        while holds(dead.endpoint, running := await _ask_others(dead)):
            if not await poll.again():
                log.warning("no replica has replaced the primary %s in %g s", dead, self._longest_election)
                break
        return running


async def _ask_others(dead: Server) -> Running:
    """Asks the members that the dead server knew. If it was not a primary, nobody needs to be asked."""
    known = dead.remembered()
    running: dict[Endpoint, Witness | None] = {}
    if any(member.slots for member in known if "myself" in member.flags):
        others = [member for member in known if not member.flags & {"myself", "noaddr"}]
        await asyncio.gather(*(_ask(Remote(member.endpoint, dead.address), running) for member in others))
    return running


async def _ask(server: Remote, running: dict[Endpoint, Witness | None]) -> None:
    """Adds the server's answer to `running`.

    A silent server is added as `None`: it may be running behind a cut link.
    """
    try:
        info = await server.info("replication")
        running[server.endpoint] = Witness(await server.view(), info)
    except NobodyThere:
        pass
    except Error:
        running[server.endpoint] = None
