"""Takes jobs, queues their groups by partition, and ends each with its results or by its deadline."""

import asyncio
import logging
import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import islice
from struct import Struct
from time import monotonic
from typing import Any

from hiredis import ReplyError

from seawall.base.futures import checked, resolve
from seawall.base.limits import MIB
from seawall.base.throttled_log import ThrottledLog
from seawall.engine.room import Evictions
from seawall.engine.valkey.execute.jobs import PENDING, Call, Group, Job, read_trailer
from seawall.engine.valkey.execute.replica_reads import Spreading
from seawall.engine.valkey.fabric_config import FabricConfig
from seawall.engine.valkey.net.address import Address
from seawall.engine.valkey.net.connection import Argument
from seawall.engine.valkey.partitions import PARTITIONS, Partition, Queue
from seawall.engine.valkey.routing.routes import Routes
from seawall.engine.valkey.shards.headroom import Memory
from seawall.engine.valkey.shards.shard import Shard
from seawall.errors import Error, Full, OutcomeUnknown, Overloaded, Unavailable
from seawall.wire.resp import failures

log = logging.getLogger("seawall.engine")

TICK_S = 0.05
MAX_QUEUED_BYTES = 256 * MIB
"""For all partitions. One whose shard is in trouble may start no more once a quarter is taken."""

WAIT_SHARE = 0.25
"""A job is refused if others have already waited this share of its timeout for a shard that is working."""

NOTHING_DONE = ": nothing was done"
MAYBE_DONE = ": the write may or may not have been applied"

News = list[tuple[Partition, int, list[Any]]]
"""For each partition, the era and the log entries of a confirmed call."""

_header = Struct(">dddddd").pack
_NO_ROOM, _NO_MEMORY = "NOROOM for the reply", "FULL of data"


class Dispatcher:
    def __init__(self, address: Address, node: bytes, now: Callable[[], int]) -> None:
        self.partitions = [Partition(index, address.prefix) for index in range(PARTITIONS)]
        self.routes = Routes(self, address)
        self.spreading = Spreading(self, address)
        self.now = now
        self.started = False
        self.unfit = ""
        """Why no data may be written, if Valkey is set up so as to lose it."""
        self.jobs: dict[Job, None] = {}
        self.on_news: Callable[[News], None] = lambda news: None
        self.on_lost: Callable[[Partition], None] = lambda partition: None
        self.on_out_of_memory: Callable[[Shard], None] = _refuse_data
        """Called when a shard's writes start to wait for room. It must see that `Headroom.resume` is called."""
        self.evictions = Evictions()
        self._node = node
        self._queued = 0
        self._failures, self._refusals = ThrottledLog(log), ThrottledLog(log)
        self._behind: dict[Partition, float] = {}  # for how long the first in its queues has waited
        self._troubled_at: dict[Partition, float] = {}
        self._timer = asyncio.get_running_loop().call_later(TICK_S, self._tick)
        self.adopt(FabricConfig(copies=1))  # until the fabric's own is read, which touches no log

    def adopt(self, config: FabricConfig) -> None:
        self.fabric_config, self.copies = config, config.copies
        ages = round(config.history_age * 1e6), round(config.spool_age * 1e6)
        self._header_end = Struct(">ddd").pack(config.history_bytes, *ages) + self._node

    def submit(self, job: Job) -> None:
        """`job.done` is called later, never from here."""
        if not job.left:
            asyncio.get_running_loop().call_soon(job.finish)
            return
        self.jobs[job] = None
        if self._queued and job.deadline < math.inf and not job.urgent and (cause := self._no_room(job)):
            self._queued += sum(group.size for group in job.groups.values())
            refusal = Overloaded(f"{cause}, and the node has no room for more that waits: nothing was done", 1)
            asyncio.get_running_loop().call_soon(self.fail, list(job.groups.values()), refusal)
            return
        for partition, group in job.groups.items():
            self._queued += group.size
            if not (group.stale_tolerant and self.spreading.divert(group)):
                queue = (partition.urgent if job.urgent else partition.writes) if job.writes else partition.reads
                queue.groups.append(group)
                if len(queue.groups) == 1:
                    self.wake(queue)

    def ask(
        self, partition: Partition, step: bytes, arguments: Sequence[Argument], then: Callable[[Any], None]
    ) -> None:
        """Runs one read of the engine's own, however long that takes."""
        job = Job(False, math.inf)
        job.read(partition, step, arguments)
        job.done = lambda results: then(results[0])
        self.submit(job)

    def order(
        self,
        partition: Partition,
        step: bytes,
        arguments: Sequence[Argument],
        then: Callable[[Any], None] | None = None,
    ) -> None:
        """Runs one write of the engine's own, however long that takes."""
        job = Job(True, math.inf)
        job.write(partition, step, arguments)
        job.done = lambda results: then(results[0]) if then else None
        self.submit(job)

    async def run(self, job: Job) -> list[Any]:
        """The job's results. Raises the first error among them."""
        answer: asyncio.Future[list[Any]] = asyncio.get_running_loop().create_future()
        job.done = partial(resolve, answer)
        self.submit(job)
        return checked(await answer)

    def wake(self, queue: Queue) -> None:
        partition = queue.partition
        if shard := partition.shard:
            (shard.reads if queue is partition.reads else shard.writes).wake(queue)

    def wake_all(self) -> None:
        for partition in self.partitions:
            for queue in partition.queues:
                queue.resting = False
                if queue.groups:
                    self.wake(queue)

    def trouble(self, partition: Partition) -> str:
        if self.routes.split:
            return self.routes.split
        if not partition.shard:
            return f"no server of the Valkey cluster has slot {partition.slot}"
        return partition.shard.trouble or partition.refusal

    def close(self) -> None:
        self._timer.cancel()
        self.spreading.close()
        self.routes.close()

    def _tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(TICK_S, self._tick)
        now = monotonic()
        abandoned: set[Partition] = set()
        for job in list(self.jobs):
            if job.deadline <= now:
                abandoned.update(job.groups)
                self._give_up(job)
            elif job.late:
                try:
                    job.late()
                except Exception:
                    self._failures.exception("an early acknowledgement failed")
        for partition in abandoned:
            for queue in partition.queues:
                queue.groups = deque(group for group in queue.groups if group.steps)
        self.wake_all()
        self.spreading.tick(now)
        self._find_who_is_behind(now)

    def _give_up(self, job: Job) -> None:
        for group in list(job.groups.values()):
            trouble = self.trouble(group.partition)
            cause = trouble or "Valkey did not answer in time"
            if job.writes and (group.sent or group.uncertain):
                self.fail([group], OutcomeUnknown(cause + MAYBE_DONE))
            elif not trouble and group.partition in self._behind:
                self.fail([group], Overloaded("Valkey is behind" + NOTHING_DONE))
            else:
                self.fail([group], Unavailable(cause + NOTHING_DONE))

    # For the pipelines

    def header(self, run: int, call: Call, fullness: int = 0) -> bytes:
        partition, first = call.partition, call.groups[0].first
        return _header(run, partition.confirmed, partition.era, first, call.room, fullness) + self._header_end

    def answer(self, groups: list[Group], results: list[Any]) -> None:
        remaining = iter(results)
        for group in groups:
            self._end(group, remaining)

    def fail(self, groups: Iterable[Group], error: Error) -> None:
        for group in groups:
            self._end(group, [error] * len(group.places))

    def settle(self, calls: list[tuple[Call, Any]], wrote: bool, sent_at: int, answered_at: int) -> None:
        """Takes the replies to a round. Followers hear of its events before its writers are answered."""
        news: News = []
        good = []
        for call, (results, entries, trailer) in calls:
            partition, groups = call.partition, call.groups
            now, seen, era, last, due, log_bytes, pattern_nodes, reply_room, lost, _ = read_trailer(trailer)
            partition.skew = max(now - answered_at, min(partition.skew, now - sent_at))
            partition.due, partition.log_bytes, partition.refusal = due, log_bytes, ""
            partition.overdue = now - due
            if lost:
                partition.confirmed = partition.era = 0
                partition.least_version.forget()
                self.on_lost(partition)
            partition.least_version.checked((era, last), sent_at)
            partition.tally.add(call, reply_room, wrote)
            if wrote or self.copies == 1:
                partition.confirmed, partition.era = max(partition.confirmed, seen), max(partition.era, era)
                partition.pattern_nodes = pattern_nodes
            elif seen > partition.confirmed:
                self._read_again(partition, groups)
                continue
            if entries:
                news.append((partition, era, entries))
            if groups[0].large:
                groups[0].job.reply_room = reply_room
            good.append((groups, call.results(results)))
        if news:
            self.on_news(news)
        for groups, results in good:
            if ReplyError in map(type, results):
                groups, results = self._without_crowded_out(groups, results)
                results = [self._error(groups[0], each) if type(each) is ReplyError else each for each in results]
            self.answer(groups, results)

    def _read_again(self, partition: Partition, groups: list[Group]) -> None:
        """They saw a write that may yet be undone. Among the writes, they are answered once it cannot be."""
        for group in groups:
            group.sent = False
            group.first = partition.requests + 1
        partition.writes.groups += [group for group in groups if group.steps]
        self.wake(partition.writes)

    def _without_crowded_out(self, groups: list[Group], results: list[Any]) -> tuple[list[Group], list[Any]]:
        """Reads that found no room in the reply go again, and one that had it all to itself goes with more."""
        served, their_results, again, remaining = [], [], [], iter(results)
        for group in groups:
            mine = list(islice(remaining, len(group.places)))
            crowded_out = any(type(each) is ReplyError and str(each) == _NO_ROOM for each in mine)
            if crowded_out and group.steps and not (group.job.writes or group.large):
                group.sent, group.large = False, group is groups[0]
                again.append(group)
            else:
                served.append(group)
                their_results += mine
        if again:
            queue = groups[0].partition.reads
            queue.groups.extendleft(reversed(again))
            self.wake(queue)
        return served, their_results

    def _end(self, group: Group, results: Iterable[Any]) -> None:
        job, places = group.job, group.places
        for place, result in zip(places, results):  # noqa: B905  (`results` may go on to the next group's)
            if job.results[place] is PENDING:
                job.results[place] = result
        if group.steps:
            group.steps = []
            self._queued -= group.size
            job.left -= 1
            if not job.left:
                del self.jobs[job]
                try:
                    job.finish()
                except Exception:
                    self._failures.exception("an acknowledgement failed")  # the other jobs still get theirs

    def _error(self, group: Group, reply: ReplyError) -> Error:
        if (text := str(reply)) == _NO_MEMORY:
            where = group.partition.shard and group.partition.shard.endpoint
            cause = f"Valkey at {where} has reached its maxmemory: delete some entries of maps, or raise that"
            self._refusals.warning("the fabric is full, and refused a write: %s", cause)
            return Full(cause)
        if text == _NO_ROOM:
            return Overloaded("too much is being read at once: ask for fewer values")
        return failures.from_text(text)

    def _no_room(self, job: Job) -> str:
        if self._queued > MAX_QUEUED_BYTES // 4 and (cause := next(filter(None, map(self.trouble, job.groups)), "")):
            return cause
        wait = self._behind and max(self._behind.get(partition, 0) for partition in job.groups)
        hopeless = wait and wait > WAIT_SHARE * (job.deadline - job.began)
        return "Valkey is behind" if hopeless or self._queued > MAX_QUEUED_BYTES else ""

    def _find_who_is_behind(self, now: float) -> None:
        """Waiting out a failover is not overload, so a partition's wait counts only since it was last in trouble."""
        self._behind = {}
        for partition in self.partitions:
            if self.trouble(partition):
                self._troubled_at[partition] = now
                self.routes.refresh_soon()
            elif queued := [queue.groups[0].job.began for queue in (partition.reads, partition.writes) if queue.groups]:
                wait = now - max(min(queued), self._troubled_at.get(partition, 0))
                if wait > TICK_S and partition.shard and partition.shard.answered_lately:
                    self._behind[partition] = wait


def _refuse_data(shard: Shard) -> None:
    """For a dispatcher that evicts nothing, such as one that only reads or amends the fabric config."""
    shard.writes.headroom.resume(Memory(), monotonic())
