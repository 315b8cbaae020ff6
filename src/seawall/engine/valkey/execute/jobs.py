"""The units of work that go to Valkey.

A step is one function of the Lua script, with its arguments. A job is the steps that one caller submits together. A
group is a job's steps in one partition, and is never split. A call is one run of the script, on some groups of one
partition. A round is the calls that go to a shard in one write.
"""

from collections.abc import Callable, Sequence
from itertools import chain
from struct import Struct
from time import monotonic
from typing import Any, NamedTuple

from seawall.engine.contract import Once
from seawall.engine.ordering import order_key
from seawall.engine.valkey.net.connection import Argument, pack
from seawall.engine.valkey.partitions import Partition
from seawall.engine.valkey.scripts import MAX_REPLY_BYTES

PENDING: Any = object()
"""Stands in `Job.results` for a step that has no result yet."""
STEP_OVERHEAD_BYTES = 200
NEVER_REFUSED = 255
"""As `Job.refused_from`: a fullness that no shard reaches."""

Step = tuple[Argument, ...]
"""A step's name, its packed header, and its arguments."""

_header = Struct(">IBdd").pack
_client_header = Struct(">IBddI").pack
_trailer = Struct(">ddddddddBB").unpack


class Group:
    """A job's steps in one partition."""

    def __init__(self, job: "Job", partition: Partition) -> None:
        self.job, self.partition = job, partition
        self.steps: list[Step] = []
        """Emptied when the group gets its results or times out. An empty group in a queue is skipped."""
        self.places: list[int] = []
        """For each step, the index of its result in `Job.results`."""
        self.reads = 0
        """How many reading steps have been added since the last writing step."""
        self.stale_tolerant = 0
        """How many of its steps a replica may answer."""
        self.first = partition.requests + 1
        """No step of this group has a lower request number. Valkey may drop the node's receipts below it."""
        self.size = self.payload = self.reply = 0
        """In bytes: `size` as queued, `payload` of the data that it writes, and `reply` as expected."""
        self.evictable = 0
        """How many bytes of `size` are the values of evictable entries."""
        self.reserved = 0
        """About how many bytes it would take from the reserve of a full shard."""
        self.sent = False
        self.large = False
        """Its values overflowed a call's usual share of the reply.

        It is sent again alone, with its job's whole room.
        """
        self.uncertain = False
        """It was sent in a round that was not confirmed, so Valkey may have run it."""


class Job:
    """One caller's steps. Add them with `read` and `write`, set `done`, and pass it to `Dispatcher.submit`."""

    done: Callable[[list[Any]], None]

    def __init__(self, writes: bool, deadline: float, urgent: bool = False) -> None:
        """`deadline` is in monotonic seconds.

        An `urgent` job overtakes other writes, so its steps cannot have receipts: add them with `read`.
        """
        self.writes, self.began, self.deadline, self.urgent = writes, monotonic(), deadline, urgent
        self.used: list[tuple[int, bytes, int]] = []
        """The evictable entries that it writes: each one's database, key, and value's size."""
        self.groups: dict[Partition, Group] = {}
        self.results: list[Any] = []
        """One for each step: Valkey's reply, an `Error`, or `PENDING`."""
        self.left = 0
        """How many groups have yet to end."""
        self.reply_room = MAX_REPLY_BYTES
        self.refused_from = NEVER_REFUSED
        """The `Admission.fullness` from which the script refuses the steps that `write` adds next."""
        self.late: Callable[[], None] | None = None
        """If set, it is called on each of the dispatcher's ticks until the job ends."""
        self._once: Once | None = None  # the last one written, whose steps in all partitions share one order key
        self._order = 0

    def read(self, partition: Partition, step: bytes, arguments: Sequence[Argument], reply: int = 0) -> None:
        """Adds a step that is safe to run twice. If its result may be large, `reply` is about its most bytes."""
        group = self._add(partition, step, _header(len(arguments), NEVER_REFUSED, 0, 0), arguments, 32 * len(arguments))
        group.reply += reply
        if self.writes:
            group.reads += 1

    def write(
        self, partition: Partition, step: bytes, arguments: Sequence[Argument], size: int = 0, once: Once | None = None
    ) -> None:
        """Adds a step that takes effect only once, however often it is sent.

        Its receipt is stored under the client's request if `once` is given, and otherwise under a request number of the
        node's.
        """
        group = self.groups.get(partition) or self._group(partition)
        if group.reads:  # earlier reads get receipts too: if they ran again, they would see this write
            for at in range(-group.reads, 0):
                partition.requests += 1
                name, _, *rest = group.steps[at]
                group.steps[at] = name, _header(len(rest), NEVER_REFUSED, partition.requests, 0), *rest
            group.reads = 0
        if once:
            if once is not self._once:
                self._once, self._order = once, order_key(once.op)
            header = _client_header(len(arguments), self.refused_from, once.request, once.lowest_open, self._order)
            header += once.client
        else:
            partition.requests += 1
            header = _header(len(arguments), self.refused_from, partition.requests, 0)
        group.payload += size
        self._add(partition, step, header, arguments, size)

    def may_use_reserve(self, partition: Partition, size: int) -> None:
        """Notes that the step just added stores `size` bytes of a lease, a job's state or alerts."""
        self.groups[partition].reserved += size + STEP_OVERHEAD_BYTES

    def finish(self) -> None:
        """Calls `done`. It first drops the callbacks, whose references back to the job would keep its results alive."""
        done, self.late = self.done, None
        del self.done
        self.groups.clear()
        done(self.results)

    def _add(self, partition: Partition, step: bytes, header: bytes, arguments: Sequence[Argument], size: int) -> Group:
        group = self.groups.get(partition) or self._group(partition)
        group.steps.append((step, header, *arguments))
        group.size += size + STEP_OVERHEAD_BYTES
        group.places.append(len(self.results))
        self.results.append(PENDING)
        return group

    def _group(self, partition: Partition) -> Group:
        group = self.groups[partition] = Group(self, partition)
        self.left += 1
        return group


class Call:
    """One run of a script, on some groups of one partition. With `merge`, identical reads are run only once.

    Merging makes no read stale, since the call is sent only after all of them were submitted.
    """

    __slots__ = ("_asked", "groups", "partition", "reserved", "room", "size", "steps")

    def __init__(self, groups: list[Group], merge: bool, room: int) -> None:
        self.groups, self.partition, self.room = groups, groups[0].partition, room
        self.steps = self._asked = groups[0].steps if len(groups) == 1 else [s for each in groups for s in each.steps]
        self.size = self.reserved = 0
        for group in groups:
            self.size += group.size
            self.reserved += group.reserved
        if merge and len(self.steps) > 1:
            self.steps = list(dict.fromkeys(self.steps))

    def largest_argument(self) -> int:
        return max((len(each) for each in chain.from_iterable(self.steps) if isinstance(each, bytes)), default=0)

    def command(self, name: bytes, sha: bytes, header: bytes) -> bytes:
        return pack((name, sha, b"1", self.partition.prefix, header, *chain.from_iterable(self.steps)))

    def results(self, replies: list[Any]) -> list[Any]:
        """Returns one result for each step of each group, repeating the replies to reads that were merged."""
        if len(self.steps) == len(self._asked):
            return replies
        return list(map(dict(zip(self.steps, replies, strict=True)).__getitem__, self._asked))


class Trailer(NamedTuple):
    """The partition's state at the end of a call. lua/call.lua describes each field."""

    now: int
    seen: int
    era: int
    last: int
    due: int
    log_bytes: int
    pattern_nodes: int
    reply_room: int
    lost: int
    hollow: int


def read_trailer(packed: bytes) -> Trailer:
    return Trailer._make(map(int, _trailer(packed)))
