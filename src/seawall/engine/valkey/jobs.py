"""A job is what one caller asks of Valkey at one time: steps, grouped by partition. A group is never split."""

from collections.abc import Callable, Sequence
from struct import Struct
from time import monotonic
from typing import Any

from seawall.engine.contract import Once
from seawall.engine.valkey.connection import Argument
from seawall.engine.valkey.partitions import Partition

PENDING: Any = object()
STEP_OVERHEAD = 200
MAX_REPLY = 256 * 1024 * 1024
"""Of values: for a round, and for the large groups of a job."""

_header = Struct(">Idd").pack


class Group:
    __slots__ = (
        "arguments",
        "first",
        "job",
        "large",
        "partition",
        "places",
        "reads",
        "reply",
        "sent",
        "size",
        "uncertain",
    )

    def __init__(self, job: "Job", partition: Partition) -> None:
        self.job, self.partition = job, partition
        self.arguments: list[Argument] = []
        """Empty once it has its results, or has given up."""
        self.places: list[int] = []
        """Where its steps' results go in the job's."""
        self.reads: list[tuple[int, int]] = []
        """The steps since the last that writes: where each one's header is, and how many arguments it has."""
        self.first = partition.requests + 1
        self.size = self.reply = 0
        self.sent = False
        self.large = False
        """Its values did not fit in a call's usual room, so it has a call to itself, with its job's room."""
        self.uncertain = False
        """It was sent before, and may have been run."""


class Job:
    __slots__ = ("began", "deadline", "done", "groups", "late", "left", "reply_room", "results", "writes")

    done: Callable[[list[Any]], None]

    def __init__(self, writes: bool, deadline: float) -> None:
        self.writes, self.began, self.deadline = writes, monotonic(), deadline
        self.groups: dict[Partition, Group] = {}
        self.results: list[Any] = []
        """One for each step: Valkey's reply, an `Error`, or `PENDING`."""
        self.left = 0
        self.reply_room = MAX_REPLY
        self.late: Callable[[], None] | None = None
        """Called now and then while it is held up."""

    def read(self, partition: Partition, step: bytes, arguments: Sequence[Argument], reply: int = 0) -> None:
        """`reply` is about the most that its result may weigh, if that is much."""
        group = self._add(partition, step, _header(len(arguments), 0, 0), arguments, 32 * len(arguments))
        group.reply += reply
        if self.writes:
            group.reads.append((len(group.arguments) - len(arguments) - 1, len(arguments)))

    def write(
        self, partition: Partition, step: bytes, arguments: Sequence[Argument], size: int = 0, once: Once | None = None
    ) -> None:
        """The step is applied once however often it is sent: under its client's request, or else under the node's."""
        group = self.groups.get(partition) or self._group(partition)
        if group.reads:  # run again, they would see this write
            for at, count in group.reads:
                partition.requests += 1
                group.arguments[at] = _header(count, partition.requests, 0)
            group.reads.clear()
        if once:
            header = _header(len(arguments), once.request, once.floor) + once.client
        else:
            partition.requests += 1
            header = _header(len(arguments), partition.requests, 0)
        self._add(partition, step, header, arguments, size)

    def _add(self, partition: Partition, step: bytes, header: bytes, arguments: Sequence[Argument], size: int) -> Group:
        group = self.groups.get(partition) or self._group(partition)
        group.arguments += (step, header, *arguments)
        group.size += size + STEP_OVERHEAD
        group.places.append(len(self.results))
        self.results.append(PENDING)
        return group

    def _group(self, partition: Partition) -> Group:
        group = self.groups[partition] = Group(self, partition)
        self.left += 1
        return group
