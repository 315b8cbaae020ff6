"""Sends a shard's reads, or its writes, in rounds: one call for each partition that has work, and one round at a time.

A round of writes ends with `WAIT` on the same connection, and nothing of it is believed until enough replicas have it.
Whatever is cut short is sent again, to whichever server then has the partition, where its receipts make that safe.
"""

from __future__ import annotations

import asyncio
import logging
import math
from time import monotonic
from typing import TYPE_CHECKING, Any

from hiredis import ReplyError

from seawall.base.throttled_log import ThrottledLog
from seawall.engine.valkey import scripts
from seawall.engine.valkey.execute.jobs import MAX_REPLY_BYTES, Call, Group
from seawall.engine.valkey.net.connection import Connection
from seawall.engine.valkey.partitions import PARTITIONS, Queue
from seawall.engine.valkey.shards.headroom import ADMITTED, USUAL, Headroom
from seawall.errors import OutcomeUnknown, Unavailable

if TYPE_CHECKING:
    from seawall.engine.valkey.execute.dispatcher import Dispatcher
    from seawall.engine.valkey.shards.shard import Shard

log = logging.getLogger("seawall.engine")

CALL_BYTES = 512 * 1024
ROUND_BYTES = 8 * 1024 * 1024
WAIT_MS = 250
FIRST_NUDGE_S = 0.002


class Pipeline:
    """One of a shard's two pipelines: its reads, or its writes."""

    def __init__(self, dispatcher: Dispatcher, shard: Shard, writes: bool) -> None:
        self.connection: Connection | None = None
        self.copies_short = ""
        """Why the round that is out is not confirmed, once that has taken a while."""
        self.headroom = Headroom()
        self._dispatcher, self._shard, self._writes = dispatcher, shard, writes
        self._script = scripts.WRITE if writes else scripts.READ
        self._loop = asyncio.get_running_loop()
        self._ready: dict[Queue, None] = {}
        self._round: list[tuple[Queue, Call]] = []
        self._replies: list[Any] = []
        self._sent_at = self._answered_at = 0
        self._due = False
        self._script_failures = ThrottledLog(log)
        self._nudge: asyncio.TimerHandle | None = None

    @property
    def stalled(self) -> bool:
        """Whether a round has been out for longer than work alone explains."""
        return bool(self._round) and self._dispatcher.now() - self._sent_at > WAIT_MS * 1000

    def wake(self, queue: Queue) -> None:
        self._ready[queue] = None
        if not (self._due or self._round):
            self._due = True
            self._loop.call_soon(self._send)

    def _send(self) -> None:
        self._due = False
        connection, shard = self.connection, self._shard
        if self._round or not connection or self._dispatcher.routes.split:
            return
        room, headroom, now = ROUND_BYTES, self.headroom, monotonic()
        most = headroom.most_call_bytes(now)
        # A read that does not fit is sent again, which one among writes cannot be, so those get all the room there is.
        share = MAX_REPLY_BYTES // (len(self._ready) or 1) if self._writes else MAX_REPLY_BYTES // PARTITIONS
        for queue in list(self._ready):
            del self._ready[queue]
            if headroom.wait and queue is queue.partition.writes:
                continue  # it is woken again when the wait ends
            if queue.partition.shard is shard and not (queue.out or queue.resting) and (groups := take(queue, most)):
                call = Call(groups, not self._writes, groups[0].job.reply_room if groups[0].large else share)
                self._round.append((queue, call))
                if (room := room - call.size) <= 0 or groups[0].large:
                    break
        if not self._round:
            return
        commands = self._commands(now)
        self._sent_at = self._dispatcher.now()
        if self._writes and (replicas := self._dispatcher.copies - 1):
            self._nudge = self._loop.call_later(FIRST_NUDGE_S, self._hurry, FIRST_NUDGE_S)
            shard.confirming.send(connection, commands, replicas, WAIT_MS, self._answered)
        else:
            connection.send(commands, self._answered)

    def _commands(self, now: float) -> list[bytes]:
        commands = []
        for queue, call in self._round:
            if queue is queue.partition.writes:
                admission = self.headroom.admit(call.size, call.reserved, now)
            else:
                admission = ADMITTED if self._writes else USUAL
            script = scripts.WRITE_WHEN_FULL if admission.past_limit else self._script
            header = self._dispatcher.header(self._shard.run, call, admission.fullness)
            commands.append(call.command(b"EVALSHA", script.sha, header))
        return commands

    def _hurry(self, delay: float) -> None:
        """Valkey sometimes sits on a `WAIT` for 40 ms, until its next write."""
        self._shard.nudge(self._round[0][0].partition)
        self._nudge = self._loop.call_later(4 * delay, self._hurry, 4 * delay) if delay < 0.03 else None

    def _answered(self, replies: list[Any] | None) -> None:
        if self._nudge:
            self._nudge.cancel()
            self._nudge = None
        if replies is None:
            self._end(confirmed=False)
            return
        if not self._replies:
            self._answered_at = self._dispatcher.now()
            self._replies, replies = replies[: len(self._round)], replies[len(self._round) :]
        replicas = self._dispatcher.copies - 1
        if not replies or (type(replies[0]) is int and replies[0] >= replicas):
            self._end(confirmed=True)
        elif type(replies[0]) is int and self.connection and list in map(type, self._replies):
            self.copies_short = (
                f"the shard at {self._shard.endpoint} has too few copies: "
                f"a write needs {replicas + 1}, and only {replies[0] + 1} took it"
            )
            self._shard.confirming.send(self.connection, [], replicas, WAIT_MS, self._answered)
        else:
            self._shard.refused(self._round[0][0].partition, str(replies[0]))
            self._end(confirmed=False)

    def _end(self, confirmed: bool) -> None:
        calls, self._round, self.copies_short = self._round, [], ""
        replies, self._replies = self._replies or [None] * len(calls), []
        dispatcher, answered = self._dispatcher, []
        for (queue, call), reply in zip(calls, replies, strict=True):
            queue.out, groups = False, call.groups
            if type(reply) is not ReplyError:
                if confirmed:
                    answered.append((call, reply))
                else:
                    _put_back(queue, groups, uncertain=self._writes)
            elif "user_script" in str(reply):
                self._script_failures.error("a script failed on Valkey at %s: %s", self._shard.endpoint, reply)
                failure = OutcomeUnknown if self._writes else Unavailable
                dispatcher.fail(groups, failure(f"Valkey at {self._shard.endpoint} says: {reply}"))
            elif str(reply).startswith("OOM "):
                self.headroom.refused(call.size, sum(group.evictable for group in groups))
                self.headroom.sent_argument(call.largest_argument(), monotonic())
                _put_back(queue, groups, uncertain=False)
            else:
                self._shard.refused(queue.partition, str(reply))
                queue.resting = True
                _put_back(queue, groups, uncertain=False)
        if self.headroom.wait:
            dispatcher.on_out_of_memory(self._shard)
        dispatcher.settle(answered, self._writes, self._sent_at, self._answered_at)
        for queue in [*self._ready, *(queue for queue, _ in calls)]:
            if queue.groups:
                dispatcher.wake(queue)


def take(queue: Queue, most_bytes: float = math.inf) -> list[Group]:
    """Enough for one call. It is larger than `most_bytes` only if it has one group."""
    groups: list[Group] = []
    waiting, room = queue.groups, CALL_BYTES
    while waiting and room > 0 and not (groups and (waiting[0].large or waiting[0].size > most_bytes)):
        group = waiting.popleft()
        if group.steps:
            group.sent = queue.out = True
            groups.append(group)
            most_bytes -= group.size
            room -= CALL_BYTES if group.large else group.size + group.reply
    return groups


def _put_back(queue: Queue, groups: list[Group], uncertain: bool) -> None:
    for group in groups:
        group.sent = False
        group.uncertain |= uncertain
    queue.groups.extendleft(group for group in reversed(groups) if group.steps)
