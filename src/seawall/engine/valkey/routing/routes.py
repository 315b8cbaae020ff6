"""Finds which primary has each partition. Valkey is asked every few seconds, and at once after any trouble.

A wrong route is slow but safe: a server that has lost a partition redirects, or cannot get its writes confirmed.
"""

import asyncio
import contextlib
import logging
import random
from collections.abc import Callable
from typing import Any

from seawall.base.tasks import spawn_restarting
from seawall.engine.valkey.net.address import Endpoint
from seawall.engine.valkey.net.connection import Connection, connect
from seawall.engine.valkey.partitions import Partition
from seawall.engine.valkey.shards.shard import Deployment, Shard
from seawall.errors import Error, Invalid, Unavailable

log = logging.getLogger("seawall.engine")

CALM_EVERY_S = 5.0
LEAST_PAUSE_S = 0.05
ASK_SECONDS = 0.5

Owners = list[Endpoint | None]
"""The primary of each partition, by index. `None` where no server has the partition's slot."""


class TwoPrimaries(Invalid):
    """More than one of the URL's standalone servers says that it is the primary."""


class Routes:
    """Keeps a `Shard` for each primary, and sets each partition's `shard`."""

    def __init__(self, deployment: Deployment, partitions: list[Partition], on_routed: Callable[[], None]) -> None:
        """`on_routed` is called after a shard has connected, or partitions have moved."""
        self.deployment = deployment
        self.shards: dict[Endpoint, Shard] = {}
        self.split = ""
        """An error's text, set while several standalone servers claim to be the primary.

        Any may be stale, so none is used.
        """
        self.on_change: Callable[[Shard], None] = lambda shard: None
        """Called when a shard has connected, or has gained or lost partitions."""
        self._address, self.partitions, self._on_routed = deployment.address, partitions, on_routed
        self._known = set(self._address.seeds)
        self._keeper: asyncio.Task[None] | None = None

    async def open(self) -> None:
        self._apply(await self._ask_afresh(list(self._known), first=True))
        self._keeper = spawn_restarting(self._keep_fresh, "finding Valkey's primaries")

    def replicas(self, shard: Shard) -> list[Endpoint]:
        if self.deployment.clustered:
            return self.deployment.listed_replicas.get(shard.endpoint, [])
        return shard.replicas.online

    def refresh_soon(self) -> None:
        self.deployment.routes_in_doubt.set()

    def _connected(self, shard: Shard) -> None:
        self.on_change(shard)
        self._on_routed()

    def close(self) -> None:
        if self._keeper:
            self._keeper.cancel()
        for shard in self.shards.values():
            shard.close()

    async def _keep_fresh(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.deployment.routes_in_doubt.wait(), CALM_EVERY_S)
            self.deployment.routes_in_doubt.clear()
            try:
                self._apply(await self._ask())
                self.split = ""
            except TwoPrimaries as error:
                if not self.split:
                    log.error("%s", error)
                self.split = str(error)
            except Error:
                pass  # each shard reports its own trouble
            await asyncio.sleep(LEAST_PAUSE_S if self.deployment.clustered else 4 * LEAST_PAUSE_S)

    async def _ask(self) -> Owners:
        sound = [shard.reader for shard in self.shards.values() if not shard.trouble]
        if sound and (self.deployment.clustered or len(self._known) == 1) and (connection := random.choice(sound)):
            return await self._owners(connection)
        return await self._ask_afresh(random.sample(list(self._known), min(len(self._known), 5)), first=False)

    async def _ask_afresh(self, endpoints: list[Endpoint], first: bool) -> Owners:
        """Asks these servers over new connections, and returns one of their answers."""

        async def ask(endpoint: Endpoint) -> Owners:
            with contextlib.closing(await connect(self._address, endpoint)) as connection:
                clustered = connection.clustered or (await connection.info("cluster")).get("cluster_enabled") == "1"
                self.deployment.clustered = clustered
                return await self._owners(connection)

        asks = [asyncio.create_task(ask(endpoint)) for endpoint in endpoints]
        try:
            await asyncio.wait(asks, timeout=None if first else ASK_SECONDS)
        finally:
            for task in asks:
                task.cancel()
            answers = await asyncio.gather(*asks, return_exceptions=True)
        found = [answer for answer in answers if isinstance(answer, list)]
        if not self.deployment.clustered and len({owners[0] for owners in found}) > 1:
            raise TwoPrimaries(f"more than one of {self._address} is a primary: name one Valkey and its replicas")
        if not found:
            errors = [answer for answer in answers if isinstance(answer, Exception)]
            raise errors[0] if errors else Unavailable(f"Valkey at {self._address} is not answering")
        return random.choice(found)

    async def _owners(self, connection: Connection) -> Owners:
        here = connection.endpoint
        if not self.deployment.clustered:
            info = await connection.info("replication", timeout=ASK_SECONDS)
            if info["role"] != "master":
                primary = f"{info.get('master_host', '?')}:{info.get('master_port', '?')}"
                raise Unavailable(f"Valkey at {here} is a replica of {primary}")
            return [here] * len(self.partitions)
        owners: Owners = [None] * len(self.partitions)
        known, listed = set(self._address.seeds), {}
        for low, high, endpoints in await self._slot_ranges(connection):
            known.update(endpoints)
            listed[endpoints[0]] = endpoints[1:]
            for partition in self.partitions:
                if low <= partition.slot <= high:
                    owners[partition.index] = endpoints[0]
        if not any(owners):
            raise Unavailable(f"Valkey at {here} is not yet part of a cluster that has slots")
        self._known, self.deployment.listed_replicas = known, listed
        return owners

    async def _slot_ranges(self, connection: Connection) -> list[tuple[int, int, list[Endpoint]]]:
        """Each range's first and last slot, and its servers, the primary first."""
        here, reply = connection.endpoint, await connection.call("CLUSTER", "SLOTS", timeout=ASK_SECONDS)
        try:
            return [
                (int(low), int(high), [self._endpoint(here, *server) for server in (primary, *replicas)])
                for low, high, primary, *replicas in reply
            ]
        except (TypeError, ValueError, AttributeError):
            raise Unavailable(f"the server at {here} answers CLUSTER SLOTS in a form that Valkey does not") from None

    def _endpoint(self, asked: Endpoint, host: bytes | None, port: int, *more: Any) -> Endpoint:
        """Reads one server of CLUSTER SLOTS.

        An empty host means the server that was asked. `?` means a server that is set to announce a hostname, and has
        none.
        """
        names = next((each for each in more if isinstance(each, dict)), {})
        host = names.get(b"ip") if host == b"?" else host
        endpoint = Endpoint(host.decode() if host else asked.host, int(port))
        return self._address.dialled(endpoint, names.get(b"hostname", b"").decode())

    def _apply(self, owners: Owners) -> None:
        changed = set()
        for partition, owner in zip(self.partitions, owners, strict=True):
            if owner and owner not in self.shards:
                self.shards[owner] = Shard(self.deployment, owner, self._connected)
            if owner and partition.shard is not self.shards[owner]:
                changed |= {partition.shard, self.shards[owner]}
                partition.shard, partition.refusal = self.shards[owner], ""
        for shard in filter(None, changed):
            if any(partition.shard is shard for partition in self.partitions):
                self.on_change(shard)
            else:
                del self.shards[shard.endpoint]
                shard.close()
        if changed:
            self._on_routed()
