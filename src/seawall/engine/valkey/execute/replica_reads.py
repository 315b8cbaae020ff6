"""Spreads stale-tolerant reads over a shard's primary and replicas.

A replica's answer is used only if its version of the partition is at least the node's least version. A read that a
replica answers late, stale or with an error goes to the primary, and that replica is skipped for a while.
"""

import asyncio
import logging
import random
from time import monotonic
from typing import Any

from hiredis import ReplyError

from seawall.base.tasks import spawn
from seawall.engine.valkey.execute.backlog import Backlog
from seawall.engine.valkey.execute.jobs import Call, Group, Trailer
from seawall.engine.valkey.execute.queues import Queue
from seawall.engine.valkey.freshness import Version
from seawall.engine.valkey.net.address import Endpoint
from seawall.engine.valkey.net.connection import Connection, connect
from seawall.engine.valkey.partitions import PARTITIONS, Partition
from seawall.engine.valkey.routing.routes import Routes
from seawall.engine.valkey.scripts import MAX_REPLY_BYTES, READ
from seawall.engine.valkey.shards.shard import Deployment
from seawall.errors import Error

log = logging.getLogger("seawall.engine")

TIMEOUT_S = 0.1
FIRST_REST_S, LONGEST_REST_S = 0.02, 2.0
IDLE_SECONDS = 60.0


class Spreading:
    """Chooses a server at random for each stale-tolerant group, and keeps a reader for each replica in use."""

    def __init__(self, backlog: Backlog, routes: Routes) -> None:
        self._backlog, self._routes = backlog, routes
        self._readers: dict[Endpoint, ReplicaReader] = {}
        self._chosen: dict[Partition, ReplicaReader | None] = {}

    def divert(self, group: Group) -> bool:
        """Returns true if a replica has taken the group, and false if it must go to the primary."""
        partition = group.partition
        if group.job.writes or group.stale_tolerant < len(group.steps):
            return False
        if partition not in self._chosen:  # once for each turn of the loop, so that reads of one key still merge
            if not self._chosen:
                asyncio.get_running_loop().call_soon(self._chosen.clear)
            self._chosen[partition] = self._choose(partition)
        if reader := self._chosen[partition]:
            reader.add(group)
        return reader is not None

    def tick(self, now: float) -> None:
        for endpoint, reader in list(self._readers.items()):
            reader.tick(now)
            if now - reader.wanted_at > IDLE_SECONDS:
                self._readers.pop(endpoint).close()

    def close(self) -> None:
        for reader in self._readers.values():
            reader.close()

    def _choose(self, partition: Partition) -> "ReplicaReader | None":
        """Picks a replica that is ready, or returns `None` for the primary."""
        now, replicas = monotonic(), self._routes.replicas(partition.shard) if partition.shard else ()
        for endpoint in replicas:
            if endpoint not in self._readers:
                self._readers[endpoint] = ReplicaReader(self._backlog, self._routes.deployment, endpoint)
        return random.choice([None, *(reader for each in replicas if (reader := self._readers[each]).ready(now))])


class ReplicaReader:
    """A connection to one replica, with one round in flight at a time."""

    def __init__(self, backlog: Backlog, deployment: Deployment, endpoint: Endpoint) -> None:
        self.wanted_at = monotonic()
        self._backlog, self._deployment, self._endpoint = backlog, deployment, endpoint
        self._connection: Connection | None = None
        self._connecting: asyncio.Task[None] | None = None
        self._waiting: dict[Partition, Queue] = {}
        self._round: list[tuple[Call, Version]] = []
        self._sent_at = self._rests_until = 0.0
        self._rest = FIRST_REST_S
        self._warned = False

    def ready(self, now: float) -> bool:
        """Whether it can take reads now. Starts connecting if that is needed."""
        self.wanted_at = now
        if now < self._rests_until or self._connecting:
            return False
        if not self._connection or self._connection.cause:
            self._connecting = spawn(self._connect(), f"connecting to the replica at {self._endpoint}")
        return not self._connecting

    def add(self, group: Group) -> None:
        if not (self._waiting or self._round):
            asyncio.get_running_loop().call_soon(self._send)
        if group.partition not in self._waiting:
            self._waiting[group.partition] = Queue(group.partition)
        self._waiting[group.partition].groups.append(group)

    def tick(self, now: float) -> None:
        if self._connection and self._round and now - self._sent_at > TIMEOUT_S:
            self._connection.close("it was slow to answer")

    def close(self) -> None:
        if self._connecting:
            self._connecting.cancel()
        if self._connection:
            self._connection.close()

    async def _connect(self) -> None:
        try:
            self._connection = connection = await connect(self._deployment.address, self._endpoint)
            if self._deployment.clustered:
                await connection.call("READONLY")
            await connection.call("SCRIPT", "LOAD", READ.source)
        except Error as error:
            if not self._warned:
                log.warning("a replica gets no reads for now: %s", error)
            if self._connection:
                self._connection.close()
            self._pass_over()
        finally:
            self._connecting, self._warned = None, not self._connection or bool(self._connection.cause)

    def _send(self) -> None:
        if self._round or not self._connection:
            return
        for partition, queue in list(self._waiting.items()):
            if groups := queue.take():
                self._round.append((Call(groups, True, MAX_REPLY_BYTES // PARTITIONS), partition.least_version.version))
            if not queue.groups:
                del self._waiting[partition]
        if self._round:
            header, self._sent_at = self._backlog.header, monotonic()
            commands = [call.command(b"EVALSHA_RO", READ.sha, header(0, call)) for call, _ in self._round]
            self._connection.send(commands, self._answered)

    def _answered(self, replies: list[Any] | None) -> None:
        calls, self._round = self._round, []
        sound = [self._settle(*call, replies and replies[index]) for index, call in enumerate(calls)]
        if all(sound):
            self._rest = FIRST_REST_S
            self._send()
            return
        self._pass_over()
        errors = [str(reply) for reply in replies or () if type(reply) is not list]
        if self._connection and any(error.startswith("NOSCRIPT") for error in errors):
            self._connection.close("its scripts were flushed")

    def _settle(self, call: Call, least_version: Version, reply: Any) -> bool:
        """Answers the call's groups, or sends them to the primary. Returns false if the replica failed or is behind."""
        trailer = Trailer(reply[2]) if type(reply) is list else None
        if not trailer or (trailer.era, trailer.last) < least_version:
            self._ask_primary(call.groups)
            return False
        if trailer.hollow or ReplyError in map(type, reply[0]):
            self._ask_primary(call.groups)
        else:
            call.partition.least_version.saw((trailer.era, trailer.last))
            self._backlog.queues[call.partition].tally.add(call, trailer.reply_room, wrote=False, on_replica=True)
            self._backlog.answer(call.groups, call.results(reply[0]))
        return True

    def _pass_over(self) -> None:
        """Skips this replica for a time that doubles with each failure, and sends its waiting reads to the primary."""
        self._rests_until, self._rest = monotonic() + self._rest, min(2 * self._rest, LONGEST_REST_S)
        waiting, self._waiting = self._waiting, {}
        for queue in waiting.values():
            self._ask_primary(list(queue.groups))

    def _ask_primary(self, groups: list[Group]) -> None:
        self._backlog.queues[groups[0].partition].reads.send_again(groups)
