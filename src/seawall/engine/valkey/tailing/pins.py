"""Tells Valkey of this node's pins, and of the logs that it has stopped following.

A new or lowered pin goes at once. The rest is not urgent, and goes a little at a time: until Valkey is told, it only
keeps more than it must. A map's log is in every partition, so releasing thousands at once would otherwise delay other
writes for seconds.
"""

import asyncio
import math
from itertools import chain, islice

from seawall.engine.valkey.execute.dispatcher import Dispatcher
from seawall.engine.valkey.execute.jobs import Job
from seawall.engine.valkey.net.connection import Argument
from seawall.engine.valkey.partitions import Partition

UPDATES_PER_TICK = 1024
"""For all partitions together."""

_LEAVE = b""


class Pins:
    """The updates waiting to be sent. A partition gets at most one call in a tick, and has at most one in flight."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._waiting: dict[Partition, dict[bytes, Argument]] = {each: {} for each in dispatcher.partitions}
        self._at_once: list[tuple[Partition, list[Argument]]] = []
        self._under_way: set[Partition] = set()
        self._served: set[Partition] = set()  # in this tick

    def store_now(self, partition: Partition, name: bytes, after: int) -> None:
        """Sends a pin with the others of this turn of the loop, or on `flush` if that comes first."""
        self._waiting[partition].pop(name, None)
        if not self._at_once:
            asyncio.get_running_loop().call_soon(self.flush)
        self._at_once.append((partition, [name, after]))

    def flush(self) -> None:
        """Queues what `store_now` has collected. Call it before any write that must come after those pins."""
        if self._at_once:
            job = Job(True, math.inf)
            for partition, arguments in self._at_once:
                job.write_shared(partition, b"pin", arguments, 0)
            self._at_once = []
            self._dispatcher.submit(job)

    def store_soon(self, partition: Partition, name: bytes, after: int) -> None:
        self._waiting[partition][name] = after

    def leave(self, partition: Partition, name: bytes) -> None:
        self._waiting[partition][name] = _LEAVE
        if partition not in self._served:
            self._send(partition, 1)

    def rejoin(self, partition: Partition, name: bytes) -> None:
        """Call before following a log. It cancels a waiting leave, which would otherwise undo the follow."""
        if self._waiting[partition].get(name) == _LEAVE:
            del self._waiting[partition][name]

    def tick(self) -> None:
        self._served.clear()
        busy = [partition for partition, waiting in self._waiting.items() if waiting]
        for partition in busy:
            self._send(partition, UPDATES_PER_TICK // len(busy))

    def _send(self, partition: Partition, count: int) -> None:
        if partition not in self._under_way:
            self.flush()
            waiting = self._waiting[partition]
            updates = [(name, waiting.pop(name)) for name in list(islice(waiting, count))]
            self._under_way.add(partition)
            self._served.add(partition)
            arguments = list(chain.from_iterable(updates))
            self._dispatcher.order(partition, b"pin", arguments, lambda reply: self._under_way.remove(partition))
