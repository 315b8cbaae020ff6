"""A node's connections to one primary, kept open for as long as it has partitions.

`WAIT` holds up whatever is behind it, so writes, reads and subscriptions each have their own.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
from collections.abc import Sequence
from time import monotonic
from typing import TYPE_CHECKING

from seawall.base import backoff
from seawall.base.tasks import spawn_restarting
from seawall.base.throttled_log import ThrottledLog
from seawall.engine.valkey import scripts
from seawall.engine.valkey.execute.pipeline import Pipeline
from seawall.engine.valkey.net.address import Address, Endpoint
from seawall.engine.valkey.net.connection import Connection, Refused, connect, pack
from seawall.engine.valkey.partitions import Partition
from seawall.engine.valkey.shards import restarts
from seawall.engine.valkey.shards.confirming import Confirming
from seawall.engine.valkey.shards.inspection import INSPECT_EVERY_S, Candidates, Probes
from seawall.engine.valkey.shards.replicas import Replicas
from seawall.errors import Error, Unavailable

if TYPE_CHECKING:
    from seawall.engine.valkey.execute.dispatcher import Dispatcher
    from seawall.engine.valkey.routing.routes import Routes

log = logging.getLogger("seawall.engine")

CHECK_EVERY_S = 0.25
QUIET_AFTER_S = 0.6
DEAD_AFTER_S = 10.0


class Shard:
    """One primary: its connections, its latest INFO, and what is known of its replicas."""

    def __init__(self, dispatcher: Dispatcher, routes: Routes, address: Address, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.reads, self.writes = Pipeline(dispatcher, self, False), Pipeline(dispatcher, self, True)
        self.subscriber: Connection | None = None
        self.info: dict[str, str] = {}
        """Its latest INFO, or empty while it is not connected."""
        self.run = 0
        """Names the server's process."""
        self.failure: Error | None = None
        """Why it is not connected."""
        self.tried = asyncio.Event()
        """Set once it has first connected, failed to, or been closed."""
        self.replicas = Replicas(str(endpoint))
        self.confirming = Confirming(self._why_no_copy)
        self.restart_risk = ""
        """Why a quick restart of the primary could wipe acknowledged writes from its replicas, if it could."""
        self._probes, self._candidates = Probes(address), Candidates()
        self._inspected_at = -math.inf
        self._surprises = ThrottledLog(log)
        self._dispatcher, self._routes, self._address = dispatcher, routes, address
        self._connections: list[Connection] = []
        self._keeper = spawn_restarting(self._keep_connected, f"the connection to Valkey at {endpoint}")

    @property
    def responsive(self) -> bool:
        return self.reads.connection is not None and self.reads.connection.silence < QUIET_AFTER_S

    @property
    def answered_lately(self) -> bool:
        return not (self.reads.stalled or self.writes.stalled)

    @property
    def trouble(self) -> str:
        """Why a call to it may be held up, if it may."""
        if not self.reads.connection:
            return str(self.failure or f"the node is connecting to Valkey at {self.endpoint}")
        if any(connection.silence >= QUIET_AFTER_S for connection in self._connections[:2]):
            return f"Valkey at {self.endpoint} is not answering"
        return self.writes.copies_short and self.writes.copies_short + self.uncounted

    @property
    def uncounted(self) -> str:
        """Which of its replicas are no copies and why, as the end of a message. Empty if all count."""
        return "".join(f"; the replica at {at} is no copy, as {why}" for at, why in self.confirming.uncounted.items())

    @property
    def replica_restart_risk(self) -> str:
        """The `restart_risk` that the shard would have after a failover, if it could have one."""
        probes = self._probes.by_endpoint.items()
        return next((p.restart_risk for at, p in probes if p.restart_risk and at not in self.confirming.uncounted), "")

    @property
    def _relies_on_replicas(self) -> bool:
        """A node that is starting does not know yet how many copies its fabric keeps."""
        return self._dispatcher.copies > 1 or not self._dispatcher.started

    def tell(self, commands: list[bytes]) -> None:
        """Sends commands that need not arrive."""
        if self.reads.connection and self.responsive:
            self.reads.connection.send(commands, lambda replies: None)

    def nudge(self, partition: Partition) -> None:
        self.tell([pack((b"SET", partition.prefix + b"nudge", b"", b"PX", 1000))])

    def refused(self, partition: Partition, reply: str) -> None:
        """Acts on an error that kept a call from running."""
        code = reply.partition(" ")[0]
        partition.refusal = f"Valkey at {self.endpoint} says: {reply}"
        if code == "ASK":
            partition.refusal = f"slot {partition.slot} is being moved from Valkey at {self.endpoint}"
        elif code == "NOSCRIPT":
            asyncio.get_running_loop().call_soon(self._drop, "its scripts were flushed")
        self._routes.refresh_soon()

    def close(self) -> None:
        self._keeper.cancel()
        self._probes.track((), log_risks=False)
        self.tried.set()
        self._drop("it no longer has any of the fabric's partitions")

    def _drop(self, cause: str) -> None:
        connections, self._connections = self._connections, []
        self.reads.connection = self.writes.connection = self.subscriber = None
        self.info = {}
        for connection in connections:
            connection.close(cause)

    async def _keep_connected(self) -> None:
        failures = 0
        while True:
            try:
                await self._connect()
                if not self._dispatcher.started:  # a node that is starting checks the replicas' settings too
                    await self._probes.tried()
                    self.confirming.update(self.replicas.links)
                self.tried.set()
                failures = 0
                await self._watch()
            except Error as error:
                self._failed(error)
            except Exception as error:
                self._surprises.exception("cannot use Valkey at %s", self.endpoint)
                self._failed(Unavailable(f"cannot use Valkey at {self.endpoint}: {error!r}"))
            self._routes.refresh_soon()
            await asyncio.sleep(backoff.doubled(failures, 0.02, 0.5) * backoff.jitter.uniform(0.5, 1))
            failures += 1

    def _failed(self, error: Error) -> None:
        if not self.failure and self._dispatcher.started:
            log.warning("%s", error)
        self.failure = error
        self._drop(str(error))
        self.tried.set()

    async def _connect(self) -> None:
        for _ in range(3):
            self._connections.append(await connect(self._address, self.endpoint))
        reader, writer, subscriber = self._connections
        with contextlib.suppress(Refused):  # where it is known, a demoted standalone server then serves no stale reads
            await reader.call("CLIENT", "CAPA", "redirect")
        for script in (scripts.READ, scripts.WRITE, scripts.WRITE_WHEN_FULL):
            await writer.call("SCRIPT", "LOAD", script.source)
        self.run = int((await writer.info("server"))["run_id"][:12], 16)
        self._inspected_at = -math.inf
        await self._check(reader)
        if self.failure and self._dispatcher.started:
            log.info("reconnected to Valkey at %s", self.endpoint)
        self.reads.connection, self.writes.connection, self.subscriber, self.failure = reader, writer, subscriber, None
        self._routes.connected(self)

    async def _watch(self) -> None:
        lost = asyncio.Event()
        reader, _, subscriber = connections = list(self._connections)
        for connection in connections:
            connection.on_lost = lost.set
        while True:
            subscriber.send([pack(("PING",))])
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(lost.wait(), CHECK_EVERY_S)
            await self._check(reader)
            for connection in connections:
                if connection.silence > DEAD_AFTER_S:
                    connection.close(f"it was silent for {DEAD_AFTER_S:g} s")
                if connection.cause:
                    raise Unavailable(connection.cause)

    async def _check(self, reader: Connection) -> None:
        if monotonic() - self._inspected_at >= INSPECT_EVERY_S:
            await self._inspect(reader)
        info = await reader.info("replication", "memory", "persistence", timeout=DEAD_AFTER_S)
        if info["role"] != "master":
            raise Unavailable(f"Valkey at {self.endpoint} is a replica")
        info.require("maxmemory_policy")  # without it, nothing says that the server never evicts
        self.info = info
        self.replicas.judge(info, monotonic())
        self._probes.track(self._replicas_to_probe(), log_risks=self._dispatcher.started)
        self.confirming.update(self.replicas.links)

    async def _inspect(self, reader: Connection) -> None:
        if not self._relies_on_replicas:
            return
        self.restart_risk = await restarts.risk(reader, self._address, DEAD_AFTER_S)
        if self._routes.clustered:
            self._candidates = Candidates(await reader.call("CLUSTER", "NODES", timeout=DEAD_AFTER_S))
        self._inspected_at = monotonic()

    def _replicas_to_probe(self) -> list[Endpoint]:
        if not self._relies_on_replicas:
            return []
        if self._routes.clustered:
            return [] if self._address.restarts_held else self._routes.replicas(self)
        return [link.endpoint for link in self.replicas.links]

    def _why_no_copy(self, replica: Endpoint, connected: Sequence[Endpoint]) -> str:
        if self._routes.clustered:
            return self._candidates.why_no_copy(replica, connected)
        return self._probes.why_no_copy(replica)
