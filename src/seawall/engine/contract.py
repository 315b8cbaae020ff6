"""What a node asks of an engine, and what every engine guarantees.

A node submits batches of operations and hears of each log's new events. The calls take callbacks and not coroutines:
the embedded engine answers a read before `read` returns, which costs no task and no turn of the loop.

Keys are Redis keys (`prices:AAPL`). A TTL is in milliseconds. A stamp is in microseconds on the engine's clock, which
never goes back. A key's version rises with each change of its value, even across a delete, so it can fence a lease.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from msgspec import Struct

from seawall.base.limits import DATABASES
from seawall.base.records import Record

TIMEOUT_S = 5.0
"""Seconds, for a batch whose caller names none."""

TOPICS = -1
KEEP_TTL = -1
ANY, PRESENT, ABSENT = -2, -1, 0
"""What a `Swap` may expect in place of a version."""

LEASES = DATABASES
"""The lease on a key of database `db` is that key's entry in `LEASES + db`. Its version is the lease's token."""

UNKNOWN_EPOCH = b"0"
"""The epoch of a stored cursor whose place was forgotten. No log has it."""

LogId = tuple[int, bytes]
"""`(TOPICS, name)` for a topic, and `(database, name)` for a map's changes."""


class Op(Struct, gc=False):
    """An operation. Each says what its result is.

    One that fails has the `Error` as its result, and has done nothing unless that is `OutcomeUnknown`.
    """


# Reads


class Get(Op):
    """A list of values, `None` where absent."""

    db: int
    keys: Sequence[bytes]


class Entry(NamedTuple):
    value: bytes
    version: int
    ttl: int  # -1 for none


class Inspect(Op):
    """The key's `Entry`, or `None`. Without `with_value`, the entry's value is empty."""

    db: int
    key: bytes
    with_value: bool = True


class Fetch(Op):
    """A list of each key's `Entry`, `None` where absent.

    With `stale`, in seconds, a replica may answer: one that has every write acknowledged longer ago than that, and all
    that this node has written, read or heard of.
    """

    db: int
    keys: Sequence[bytes]
    stale: float = 0


class Measure(Op):
    """The size of the key's value, or `None` if it is absent. It is for reports, and may be a moment off."""

    db: int
    key: bytes


class Count(Op):
    """The entries in a map, or in the whole database. Those that expired a moment ago may count."""

    db: int
    map: bytes | None = None


class KeyPage(Struct):
    """Keys with their values' sizes in bytes, and the cursor for the next page: 0 after the last. It may be empty."""

    cursor: int
    keys: list[bytes]
    sizes: list[int]


class Scan(Op):
    """A `Page` of a map, or of the whole database, from about `count` places. Keys are whole Redis keys.

    An entry that is there from cursor 0 to the last page comes exactly once. A page ends early once it holds about
    128 KiB. With `count` 0, all come in one page. Without `with_values`, the result is a `KeyPage`.
    """

    db: int
    map: bytes | None
    cursor: int
    count: int
    with_values: bool = True


class Snapshot(Op):
    """A `Page` of a followed map, with the map's own keys.

    The snapshot is cut at the last record that the listener heard before cursor 0 was asked for. Its pages hold each
    entry that has not changed since, and no other. By the time of each page, the listener has heard the changes of
    those that it leaves out. Any cursor but 0 may be asked for again, and the entries keep their order.
    """

    log: LogId
    cursor: int
    count: int


class Read(Op):
    """A `Record` of about `size` that includes event `after + 1`, or the `Gap` that swallowed it."""

    log: LogId
    after: int
    size: int


class Place(NamedTuple):
    """About where in a log an event lies."""

    offset: int
    stamp: int


class Locate(Op):
    """The `Place` of the event after a position, or `None` if the position is not of this log as it now stands.

    If the log is followed, the listener has by then heard up to that position, whichever node gave it out. For a map
    and an epoch that is not this node's, it has heard every change that was acknowledged before the call.
    """

    log: LogId
    epoch: bytes
    number: int


class StoredCursor(NamedTuple):
    topic: bytes
    name: bytes
    epoch: bytes
    number: int
    head: int
    claim: int
    expires: int  # a stamp


class ListCursors(Op):
    """Every `StoredCursor` that has not expired."""


# Writes


class Set(Op):
    """Sets the keys, with a `ttl` of 0 for none. The last version written."""

    db: int
    keys: Sequence[bytes]
    values: Sequence[bytes]
    ttl: int = 0


class Swap(Op):
    """Sets the key if it has the version expected. The new version, or 0 if it had another."""

    db: int
    key: bytes
    value: bytes
    expect: int
    ttl: int = 0


class Delete(Op):
    """How many of the keys were there."""

    db: int
    keys: Sequence[bytes]


class Increment(Op):
    """The key's new value, a 64-bit integer. It keeps its TTL."""

    db: int
    key: bytes
    amount: int


class Expire(Op):
    """Gives the key a TTL: none for `None`, and a delete for 0 or less. Whether anything changed.

    `only` has the conditions of Redis's EXPIRE. The version stays as it is.
    """

    db: int
    key: bytes
    ttl: int | None
    only: Sequence[Literal["NX", "XX", "GT", "LT"]] = ()


class Clear(Op):
    """Deletes every key of a database, or of all."""

    db: int | None


class Acquire(Op):
    """Takes the lease on a key for `ttl`, if the key has the version expected and nobody holds the lease.

    The lease's token, which is above that of every earlier one; or minus the holder's; or 0 for another version.
    """

    db: int
    key: bytes
    expect: int
    ttl: int


class Outcome(NamedTuple):
    done: int
    awaited: int
    """The token of the lease that this ended, if somebody may be waiting for that. Otherwise 0."""


class Renew(Op):
    """If the lease with this token still holds: sets the key to any `value`, and gives the lease `lease` more to run.

    A `lease` of 0 ends it. The `Outcome`.
    """

    db: int
    key: bytes
    token: int
    lease: int
    value: bytes | None = None
    ttl: int = 0


class Revoke(Op):
    """Deletes a key, and ends the lease on it. The `Outcome`, which is done if the key was there."""

    db: int
    key: bytes


class Publish(Op):
    """Publishes messages to a topic. The position of the last."""

    topic: bytes
    values: Sequence[bytes]
    keys: Sequence[bytes | None] | None = None


class Once(Op):
    """Applies a write unless this client's request was applied before, and gives its first result.

    The client will not again send a request below `lowest_open`. A write that was not applied gets `Overloaded` if a
    later request of the client has been applied to the same map or topic: see `engine.ordering`.
    """

    client: bytes
    request: int
    lowest_open: int
    op: Op


class Retire(Op):
    """The client will not again send a request below `lowest_open`, or for `None` any at all: those results can go."""

    client: bytes
    lowest_open: int | None = None


class Extent(Struct):
    """A log holds the events after `start`, up to `head`."""

    epoch: bytes
    start: int
    start_offset: int
    head: int
    head_offset: int


class Follow(Op):
    """The log's `Extent`. Once that is handed over, the listener hears each later record, until `release`.

    A topic keeps its positions whether it is followed or not. A map's changes are logged only while it is, and their
    numbers are this node's own.
    """

    log: LogId


class FollowPatterns(Op):
    """Adds `patterns` to the globs that are followed, and takes `dropped` away.

    The listener also hears the records of every topic that a followed glob matches, and maybe of others.
    """

    patterns: Sequence[bytes]
    dropped: Sequence[bytes] = ()


class ClaimCursor(Op):
    """Takes over a topic's stored cursor, making it at the head if need be. The `StoredCursor`, with a new claim.

    With `claim`, it goes on under that claim instead, or fails with `TakenOver`. A cursor keeps the events after it in
    the log, until it expires `ttl` after its last use. From then it keeps only its place, in a topic that goes on
    counting, until it is used again, dropped, or its room is needed for a new one. One that returns after that has
    `UNKNOWN_EPOCH` until it is moved. So may, rarely, a new one.
    """

    topic: bytes
    name: bytes
    ttl: int
    claim: int = 0


class SaveCursor(Op):
    """Moves a stored cursor to `number`, or for `None` only renews it. Fails with `TakenOver` under an old claim."""

    topic: bytes
    name: bytes
    claim: int
    number: int | None


class DropCursor(Op):
    """Whether the stored cursor was there, expired or not."""

    topic: bytes
    name: bytes


class Take(Op):
    """Adds `charge` to a caller's debt under a limiter, unless that passes `ceiling`. Whether it did, and the debt.

    All are microseconds, which time pays off. Fractions of a microsecond count, though the debt that is returned is
    rounded down. Debts are held in bounded memory, and a restart may forgive them.
    """

    limiter: bytes
    caller: bytes
    charge: float
    ceiling: float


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
