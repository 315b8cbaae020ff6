"""Starts a new cluster on several hosts: plans which servers each runs, and waits until all of them are up."""

import asyncio
import logging
from bisect import bisect
from collections import Counter
from collections.abc import Sequence
from hashlib import sha256
from time import monotonic

from seawall.cluster.inspect import health, members
from seawall.cluster.placement import planner, rules
from seawall.cluster.placement.model import Problem
from seawall.cluster.placement.slots import first_ranges
from seawall.cluster.rebalance import reservations
from seawall.cluster.remote import Remote
from seawall.cluster.supervise import forming, label
from seawall.cluster.supervise.layout import check_reachable, resolve
from seawall.cluster.topology import Topology, listed
from seawall.engine.valkey.net.address import Address, Endpoint
from seawall.errors import Error, Unavailable

log = logging.getLogger("seawall.cluster")

LOOK_EVERY_S, SAY_EVERY_S = 0.25, 30.0


class Founding:
    """The plan for a new cluster.

    Each host computes the same one, and the first host that is named forms the cluster.
    """

    def __init__(self, topology: Topology, password: str | None) -> None:
        self.addresses = {host.name: resolve(host.address or host.name) for host in topology.hosts}
        check_reachable(self.addresses)
        self._problem: Problem = topology.problem()
        self._places, self._dev = planner.plan(self._problem), topology.dev
        self._login, self._port = Address((), password=password), topology.port
        self.copies = self._problem.shards[0].copies
        self.servers = Counter[str]()
        """How many servers each host starts."""
        self._shards = [[self._next_server(host) for host in place.hosts] for place in self._places]
        first_slots = [slots[0] for slots in first_ranges(len(self._places))]
        self._reservations = reservations.as_stored(topology.reservations, dict(enumerate(first_slots)), self.addresses)
        self._keepers = self._shards[bisect(first_slots, reservations.SLOT) - 1]
        self.digest = sha256(repr([list(map(str, shard)) for shard in self._shards]).encode()).hexdigest()[:12]
        """A hash of the plan, by which hosts check that they were started with the same topology."""

    @property
    def seeds(self) -> list[Endpoint]:
        return [Endpoint(address, self._port) for address in self.addresses.values()][:3]

    async def exists(self) -> bool:
        """Whether any host is in a cluster that covers all slots.

        It asks two servers on each, as one may be the spare.
        """
        servers = [self._remote(host, number) for host in self.addresses for number in (0, 1)]
        views = await asyncio.gather(*(server.members() for server in servers), return_exceptions=True)
        return any(isinstance(view, list) and members.covers_all_slots(view) for view in views)

    async def wait(self, me: str) -> None:
        """Returns once the cluster exists."""
        if await self.exists():
            return
        said, said_at = "", 0.0
        while not await self.exists():
            complaint = await self._absent()
            if not complaint and me == next(iter(self.addresses)):
                complaint = await self._form()
            if complaint and (complaint != said or monotonic() - said_at > SAY_EVERY_S):
                said, said_at = complaint, monotonic()
                log.info("%s", complaint)
            await asyncio.sleep(LOOK_EVERY_S)
        if self._reservations:
            await self._store_reservations()

    async def _store_reservations(self) -> None:
        """Stores the reservations if no host has yet. Every host tries, in case another stops first."""

        async def store(servers: Sequence[Remote]) -> None:
            refusals = []
            for server in servers:  # the shard may have failed over already
                try:
                    return await reservations.write(server, self._reservations, only_if_absent=True)
                except Unavailable as refusal:
                    refusals.append(refusal)
            raise refusals[0]

        try:
            await health.wait_for(store, self._keepers)
        except Error as error:
            error.add_note(
                "the cluster is formed, but a later `balance` would undo its reservations: run this command again, "
                "and then `seawall cluster balance URL --apply` with the same reservations"
            )
            raise

    async def _form(self) -> str:
        log.info("all hosts are there: forming the cluster")
        for breach in rules.breaches(self._problem, self._places, self._places, self._dev):
            log.warning("%s", breach.text)
        try:
            await forming.form(self._shards)
        except Error as error:
            return f"could not form the cluster, and will try again: {error}"
        return ""

    async def _absent(self) -> str:
        causes = await asyncio.gather(*map(self._why_absent, self.addresses))
        absent = {host: cause for host, cause in zip(self.addresses, causes, strict=True) if cause}
        return f"waiting for {listed(list(absent))}: {next(iter(absent.values()))}" if absent else ""

    async def _why_absent(self, host: str) -> str:
        try:
            for number in range(max(1, self.servers[host])):
                async with self._remote(host, number).connected() as connection:
                    found = await label.read(connection)
                if not found or (found.host, found.plan) != (host, self.digest):
                    return f"{host} was not started with the same hosts, shards, replicas and reservations as this one"
        except Error as error:
            return str(error)
        return ""

    def _next_server(self, host: str) -> Remote:
        self.servers[host] += 1
        return self._remote(host, self.servers[host] - 1)

    def _remote(self, host: str, number: int) -> Remote:
        return Remote(Endpoint(self.addresses[host], self._port + number), self._login)
