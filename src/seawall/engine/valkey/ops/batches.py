"""Runs a batch of the contract's operations as one job, and makes their results from the steps' replies."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from time import monotonic
from typing import Any, NamedTuple

from seawall.base.tasks import spawn
from seawall.base.throttled_log import ThrottledLog
from seawall.engine import contract as ops
from seawall.engine.room import check_key_lengths, is_evictable
from seawall.engine.valkey.execute.dispatcher import MAYBE_DONE, NOTHING_DONE, Dispatcher
from seawall.engine.valkey.execute.jobs import NEVER_REFUSED, PENDING, Job
from seawall.engine.valkey.room import uses
from seawall.engine.valkey.shards.headroom import FULL
from seawall.errors import Error, Full, OutcomeUnknown, Unavailable

LATE_AFTER_S = 0.05

_faults = ThrottledLog(logging.getLogger("seawall.engine"))


class Stages(NamedTuple):
    """The plan of an operation that has more to do once its steps are answered.

    `wait` may start more work, which the batch awaits. If the steps or that work fail, `failed` is called in place of
    `result`.
    """

    result: Callable[[list[Any]], Any]
    """Called just before the batch's `done`, with nothing in between."""
    wait: Callable[[list[Any]], Awaitable[object] | None] | None = None
    failed: Callable[[], None] | None = None


Plan = Callable[[list[Any]], Any] | Stages
"""What makes an operation's result from the replies to its steps."""

Planner = Callable[[Job, Any, ops.Once | None], Plan]
"""Adds an operation's steps to a job. If it raises, it must not have added any."""

_waiting: set[asyncio.Task[None]] = set()


class Batch:
    """One call of `Engine.read` or `Engine.write`, from its operations to its results."""

    __slots__ = ("_done", "_early", "_evictions", "_job", "_plans", "_told")

    def __init__(self, writes: bool, done: ops.Done, timeout: float, early: ops.Early | None) -> None:
        self._job = Job(writes, monotonic() + timeout)
        self._plans: list[tuple[ops.Op, Plan | Error, int, int]] = []
        self._done, self._early = done, early
        self._told = 0

    def run(self, dispatcher: Dispatcher, planners: Mapping[type[ops.Op], Planner], batch: Sequence[ops.Op]) -> None:
        job, results, self._evictions = self._job, self._job.results, dispatcher.evictions
        for op in batch:
            start = len(results)
            plan: Plan | Error
            once = None
            if type(op) is ops.Once:
                once, op = op, op.op
            job.refused_from = NEVER_REFUSED
            try:
                if op.traits.room != "none":
                    _prepare_to_store(dispatcher, job, op)
                plan = planners[type(op)](job, op, once)
            except Error as error:
                plan = error.detached()
            self._plans.append((op, plan, start, len(results)))
        if job.used:
            uses.note_writes(job, dispatcher.partitions)
        job.done = self._answered
        if self._early and len(batch) > 1:
            job.late = self._held_up
        dispatcher.submit(job)

    def _answered(self, replies: list[Any]) -> None:
        waits: dict[int, asyncio.Future[Any]] = {}
        for index, (_, plan, start, stop) in enumerate(self._plans):
            if type(plan) is not Stages or not plan.wait or _failure(replies[start:stop]):
                continue
            if wait := plan.wait(replies[start:stop]):
                waits[index] = asyncio.ensure_future(wait)
        if waits:
            _waiting.add(task := spawn(self._finish_after(waits, replies), "finishing a batch"))
            task.add_done_callback(_waiting.discard)
        else:
            self._done([self._result(op, plan, replies[start:stop]) for op, plan, start, stop in self._plans])

    async def _finish_after(self, waits: dict[int, asyncio.Future[Any]], replies: list[Any]) -> None:
        await asyncio.wait(waits.values(), timeout=max(0, self._job.deadline - monotonic()) + 0.1)
        answers = [replies[start:stop] for _, _, start, stop in self._plans]
        for index, wait in waits.items():
            if wait.cancel():
                answers[index] = [Unavailable("the node did not catch up with Valkey in time")]
                continue
            try:
                wait.result()
            except Error as error:
                answers[index] = [error.detached()]
            except Exception:
                answers[index] = [_fault(Unavailable)]
        plans = zip(self._plans, answers, strict=True)
        self._done([self._result(op, plan, mine) for (op, plan, _, _), mine in plans])

    def _result(self, op: ops.Op, plan: Plan | Error, replies: list[Any]) -> Any:
        if isinstance(plan, Error):
            return plan
        is_sound = len(replies) == 1 and not isinstance(replies[0], Error)  # the usual case, found quickly
        error = None if is_sound else _failure(replies, op.traits.writes and type(plan) is not Stages)
        try:
            if not error:
                return plan.result(replies) if isinstance(plan, Stages) else plan(replies)
            if isinstance(plan, Stages) and plan.failed:
                plan.failed()
        except Exception:  # the caller must still be answered, and so must the batch's other operations
            error = _fault(OutcomeUnknown)
        if isinstance(error, OutcomeUnknown) and (not op.traits.writes or isinstance(plan, Stages)):
            return Unavailable(_cause(error))
        self._evictions.refused_full += isinstance(error, Full)
        return error

    def _held_up(self) -> None:
        """Hands over the results that are ready, so that one slow shard does not delay the others' answers."""
        replies = self._job.results
        answered = len(replies) - replies.count(PENDING)
        if self._early and answered > self._told and monotonic() - self._job.began > LATE_AFTER_S:
            self._told = answered
            self._early(
                {
                    index: self._result(op, plan, replies[start:stop])
                    for index, (op, plan, start, stop) in enumerate(self._plans)
                    if type(plan) is not Stages and PENDING not in replies[start:stop]
                }
            )


def check_writable(dispatcher: Dispatcher, op: ops.Op) -> None:
    """Raises unless Valkey is configured to keep data safely, and the operation's keys are short enough to store."""
    if dispatcher.unfit:
        raise Unavailable(dispatcher.unfit)
    if op.traits.on == "keys":
        check_key_lengths(op.keys)


def _prepare_to_store(dispatcher: Dispatcher, job: Job, op: ops.Op) -> None:
    """Checks an operation that can take more room, has a full shard refuse it, and notes its evictable entries."""
    check_writable(dispatcher, op)
    if op.traits.room not in ("lease", "leased_value"):  # those steps may use the reserve, and decide for themselves
        job.refused_from = FULL.fullness
    if op.traits.on == "keys" and op.values and any(map(is_evictable, op.keys)):
        entries = zip(op.keys, op.values, strict=True)
        job.used += [(op.db, key, len(value)) for key, value in entries if is_evictable(key)]


def _failure(replies: list[Any], changes: bool = False) -> Error | None:
    """The error of an operation with these replies, if any. With `changes`, each step that succeeded changed data."""
    errors = [reply for reply in replies if isinstance(reply, Error)]
    if unknown := [error for error in errors if isinstance(error, OutcomeUnknown)]:
        return unknown[0]
    if changes and 0 < len(errors) < len(replies):
        return OutcomeUnknown(f"the write was applied to only some of its keys: {_cause(errors[0])}")
    return errors[0] if errors else None


def _fault(kind: type[Error]) -> Error:
    """Logs the unexpected exception that is being handled, and gives the error for the operation's caller."""
    _faults.exception("the node failed on a reply from Valkey")
    return kind("the node failed on Valkey's reply: see its log")


def _cause(error: Error) -> str:
    return str(error).removesuffix(NOTHING_DONE).removesuffix(MAYBE_DONE)
