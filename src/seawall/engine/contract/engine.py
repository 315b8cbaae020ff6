"""The interface of an engine: a node submits batches of operations, and hears of each log's new events.

The calls take callbacks and not coroutines. The embedded engine answers a read before `read` returns, which costs no
task and no turn of the loop.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final, NamedTuple, Protocol

from msgspec import Struct

from seawall.base.records import Record
from seawall.engine.contract.declarations import LogId, Op

TIMEOUT_S: Final = 5.0
"""The timeout of a batch whose caller gives none."""

Done = Callable[[list[Any]], None]
Early = Callable[[dict[int, Any]], None]
"""Gets some of a batch's results, by index, while the rest are held up. `done` still gets them all."""


class Replica(Struct, frozen=True):
    """A copy of some of the engine's data."""

    primary: str
    reason: str
    """Why it is slow, if it is."""
    lag_bytes: int
    lag_seconds: float


class ShardInfo(Struct):
    primary: str
    partitions: int
    used_memory: int
    trouble: str
    replicas: Mapping[str, Replica]
    """By address."""


class EngineHealth(NamedTuple):
    """How well the node keeps up with its engine, and the engine with itself."""

    lag: float = 0.0
    """For how many seconds the listener may have been missing events."""
    reason: str = ""
    cut_off: bool = False
    """No part of the engine answers."""
    replicas: Mapping[str, Replica] = {}
    """By address."""


class Work(NamedTuple):
    """What a node has asked of one partition for its clients since it started, after merging."""

    primary: str
    reads: int
    replica_reads: int
    writes: int
    size: int


class Listener(Protocol):
    def appended(self, log: LogId, epoch: bytes, record: Record) -> None:
        """A log has new events, which no single fault can undo. They come in order, with no gap.

        The epoch changes after a failover. The new one serves for the earlier events too.
        """

    def trimmed(self, log: LogId, start: int, offset: int) -> None:
        """A log that is followed or pinned no longer holds the events up to `start`."""

    def broken(self, log: LogId | None, reason: str) -> None:
        """The log cannot go on from what was heard, and is released. `None` stands for what the patterns match."""

    def told(self, message: bytes) -> None:
        """What a node, maybe this one, gave to `tell`."""


class Engine(Protocol):
    node: str
    """Names this node among those that share the engine. Empty if none can."""

    def start(self, listener: Listener) -> None: ...

    def now(self) -> int:
        """The engine's clock, as a stamp."""

    def describe(self) -> dict[str, int | str]:
        """The engine's kind, topology and use of room, for INFO."""

    def health(self) -> EngineHealth: ...

    def shards(self) -> Sequence[ShardInfo]: ...

    def work(self) -> Sequence[Work]:
        """By partition, or empty if the engine has none."""

    def heard_until(self, every: float) -> int:
        """The listener has heard all changes to followed maps, expiries too, that were acknowledged before this stamp.

        For a while, the engine moves it on at least `every` seconds, if it can.
        """

    def tell(self, message: bytes, node: str = "") -> None:
        """Sends a message to one node, or to all. It may be lost, or overtaken."""

    def read(self, ops: Sequence[Op], done: Done, timeout: float = TIMEOUT_S, early: Early | None = None) -> None:
        """Runs reads. They see every acknowledged write, and none that may yet be undone.

        Reads that are alike and wait at the same time are one read, and share their result: do not change it.
        """

    def write(self, ops: Sequence[Op], done: Done, timeout: float = TIMEOUT_S, early: Early | None = None) -> None:
        """Runs writes, and any reads among them: in each partition, in order and after those submitted earlier.

        Nothing comes between the operations of a batch that share a partition. `done` is the acknowledgement: it is
        called after `write` has returned, once the writes are durable or `timeout` has passed.
        """

    def pin(self, log: LogId, after: int) -> None:
        """Keeps the log's events after this number beyond its history, within the spool's age and the shared cap."""

    def release(self, log: LogId) -> None:
        """Stops following a log, and drops its pin."""

    async def close(self) -> None:
        """Finishes what was submitted, and makes it safe."""
