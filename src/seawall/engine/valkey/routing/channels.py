"""Sharded pub/sub that stays subscribed through failovers and migrations.

A message may be lost, so nothing may rely on one arriving.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from hiredis import ReplyError

from seawall.base.throttled_log import ThrottledLog
from seawall.engine.valkey.net.connection import Connection, pack
from seawall.engine.valkey.partitions import Partition
from seawall.engine.valkey.routing.routes import Routes
from seawall.engine.valkey.shards.shard import Shard

RESUBSCRIBES_PER_TICK = 5000
"""After resubscribing to this many channels, the remaining partitions wait for the next tick."""

_TAG_END = b"}:"

Handler = Callable[[bytes, bytes], None]
"""Gets the name of a channel, as it was given to `subscribe`, and a message."""


class Channels:
    """The node's subscriptions. Each channel belongs to a partition, and is served by that partition's shard."""

    def __init__(self, routes: Routes, on_gap: Callable[[], None]) -> None:
        """`on_gap` is called when messages may have been missed."""
        self._routes, self._on_gap, db = routes, on_gap, routes.deployment.address.db
        self._wanted: dict[Partition, dict[bytes, Handler]] = {partition: {} for partition in routes.partitions}
        # A channel's name in Valkey has the database in it, since a server's databases share their channels.
        self._prefixes = {partition: b"%b%d:" % (partition.prefix, db) for partition in routes.partitions}
        self._by_tag = {partition.prefix.removesuffix(_TAG_END): partition for partition in routes.partitions}
        self._served_by: dict[Partition, Connection] = {}
        self._leaving: Counter[tuple[Connection, bytes]] = Counter()
        self._last_joined: set[bytes] = set()
        self._failures = ThrottledLog(logging.getLogger("seawall.engine"))
        routes.on_change = self._shard_changed

    def subscribe(self, partition: Partition, name: bytes, handler: Handler) -> None:
        self._wanted[partition][name] = handler
        if connection := self._served_by.get(partition):
            connection.send_soon(pack((b"SSUBSCRIBE", self._channel(partition, name))))

    def unsubscribe(self, partition: Partition, name: bytes) -> None:
        channel = self._channel(partition, name)
        del self._wanted[partition][name]
        if connection := self._served_by.get(partition):
            self._leaving[connection, channel] += 1
            connection.send_soon(pack((b"SUNSUBSCRIBE", channel)))

    def publish(self, messages: Iterable[tuple[Partition, bytes, bytes]]) -> None:
        commands: dict[Shard | None, list[bytes]] = defaultdict(list)
        for partition, name, message in messages:
            commands[partition.shard].append(pack((b"SPUBLISH", self._channel(partition, name), message)))
        for shard, batch in commands.items():
            if shard:
                shard.tell(batch)

    def tick(self) -> None:
        """Subscribes again where a partition has moved, or its server has dropped its channels."""
        room = RESUBSCRIBES_PER_TICK
        for partition in self._routes.partitions:
            connection = partition.shard.subscriber if partition.shard else None
            if connection is not self._served_by.get(partition):
                self._serve(partition, connection if room > 0 else None)
                room -= len(self._wanted[partition]) if connection else 0

    def _serve(self, partition: Partition, connection: Connection | None) -> None:
        self._served_by.pop(partition, None)
        if connection:
            if channels := [self._channel(partition, name) for name in self._wanted[partition]]:
                self._last_joined.add(channels[-1])
                connection.send([pack((b"SSUBSCRIBE", *channels))])
            self._served_by[partition] = connection

    def _channel(self, partition: Partition, name: bytes) -> bytes:
        return self._prefixes[partition] + name

    def _shard_changed(self, shard: Shard) -> None:
        if connection := shard.subscriber:
            connection.on_unasked = partial(self._heard, connection)
        self._leaving = Counter({key: count for key, count in self._leaving.items() if not key[0].cause})
        self.tick()

    def _heard(self, connection: Connection, frame: Any) -> None:
        if type(frame) is ReplyError:
            self._start_over(connection)
        elif frame[0] == b"smessage":
            partition = self._by_tag[frame[1].partition(_TAG_END)[0]]
            name = frame[1].removeprefix(self._prefixes[partition])
            if handler := self._wanted[partition].get(name):
                try:
                    handler(name, frame[2])
                except Exception:  # a poll will find what it announced, and later messages must still be handled
                    self._failures.exception("the node failed on a message on the channel %r", frame[1][:200])
        elif frame[0] == b"ssubscribe" and frame[1] in self._last_joined:
            self._last_joined.remove(frame[1])
            self._on_gap()
        elif frame[0] == b"sunsubscribe":
            key = connection, frame[1]
            self._leaving[key] -= 1
            if self._leaving[key] < 0:
                self._start_over(connection)
            if self._leaving[key] <= 0:
                del self._leaving[key]

    def _start_over(self, connection: Connection) -> None:
        """The server refused or dropped a subscription, so the next tick subscribes to all of its channels again."""
        if connection in self._served_by.values():
            self._served_by = {each: other for each, other in self._served_by.items() if other is not connection}
            self._routes.refresh_soon()
