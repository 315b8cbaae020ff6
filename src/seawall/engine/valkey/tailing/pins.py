"""Tells Valkey, a little at a time, that this node has raised its pin on a log or has stopped following it.

Neither is urgent: until Valkey is told, it only keeps more than it must. A map's log is in every partition, so
releasing thousands at once would otherwise delay other writes for seconds.
"""

from itertools import chain, islice

from seawall.engine.valkey.execute.dispatcher import Dispatcher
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
        self._under_way: set[Partition] = set()
        self._served: set[Partition] = set()  # in this tick

    def store_now(self, partition: Partition, name: bytes, after: int) -> None:
        self._waiting[partition].pop(name, None)
        self._dispatcher.order(partition, b"pin", (name, after))

    def store_soon(self, partition: Partition, name: bytes, after: int) -> None:
        self._waiting[partition][name] = after

    def leave(self, partition: Partition, name: bytes) -> None:
        self._waiting[partition][name] = _LEAVE
        if partition not in self._served:
            self._send(partition, 1)

    def rejoin(self, partition: Partition, name: bytes, may_have_pin: bool) -> None:
        """Call before following a log. It cancels a waiting leave, which would otherwise undo the follow.

        If the log may have a pin, the leave is sent now instead, so that the pin does not outlast its receiver.
        """
        if self._waiting[partition].get(name) == _LEAVE:
            del self._waiting[partition][name]
            if may_have_pin:
                self._dispatcher.order(partition, b"pin", (name, _LEAVE))

    def tick(self) -> None:
        self._served.clear()
        busy = [partition for partition, waiting in self._waiting.items() if waiting]
        for partition in busy:
            self._send(partition, UPDATES_PER_TICK // len(busy))

    def _send(self, partition: Partition, count: int) -> None:
        if partition not in self._under_way:
            waiting = self._waiting[partition]
            updates = [(name, waiting.pop(name)) for name in list(islice(waiting, count))]
            self._under_way.add(partition)
            self._served.add(partition)
            arguments = list(chain.from_iterable(updates))
            self._dispatcher.order(partition, b"pin", arguments, lambda reply: self._under_way.remove(partition))
