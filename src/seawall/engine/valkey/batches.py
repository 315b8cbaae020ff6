"""Runs a batch of the contract's operations as one job, and makes their results from its steps'."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from time import monotonic
from typing import Any, NamedTuple

from seawall.engine import contract as ops
from seawall.engine.valkey.dispatcher import MAYBE_DONE, NOTHING_DONE, Dispatcher
from seawall.engine.valkey.jobs import PENDING, Job
from seawall.errors import Error, OutcomeUnknown, Unavailable

LATE_AFTER = 0.05


class Stages(NamedTuple):
    """For an operation that has more to do once its steps are answered."""

    result: Callable[[list[Any]], Any]
    """Called just before the batch's `done`, with nothing in between."""
    wait: Callable[[list[Any]], Awaitable[object] | None] | None = None
    failed: Callable[[], None] | None = None


Plan = Callable[[list[Any]], Any] | Stages
"""What makes an operation's result from the replies to its steps."""

Planner = Callable[[Job, Any, ops.Once | None], Plan]
"""Adds an operation's steps to a job. It raises before it has added any, or not at all."""

_waiting: set[asyncio.Task[None]] = set()


class Batch:
    __slots__ = ("_done", "_early", "_job", "_plans", "_told")

    def __init__(self, writes: bool, done: ops.Done, timeout: float, early: ops.Early | None) -> None:
        self._job = Job(writes, monotonic() + timeout)
        self._plans: list[tuple[Plan | Error, int, int]] = []
        self._done, self._early = done, early
        self._told = 0

    def run(self, dispatcher: Dispatcher, planners: Mapping[type[ops.Op], Planner], batch: Sequence[ops.Op]) -> None:
        job, results = self._job, self._job.results
        for op in batch:
            start = len(results)
            plan: Plan | Error
            try:
                plan = (
                    planners[type(op.op)](job, op.op, op) if type(op) is ops.Once else planners[type(op)](job, op, None)
                )
            except Error as error:
                plan = error
            self._plans.append((plan, start, len(results)))
        job.done = self._answered
        if self._early and len(batch) > 1:
            job.late = self._held_up
        dispatcher.submit(job)

    def _answered(self, replies: list[Any]) -> None:
        self._job.late = None
        waits: dict[int, asyncio.Future[Any]] = {}
        for index, (plan, start, stop) in enumerate(self._plans):
            if type(plan) is not Stages or not plan.wait or _failure(replies[start:stop]):
                continue
            if wait := plan.wait(replies[start:stop]):
                waits[index] = asyncio.ensure_future(wait)
        if waits:
            _waiting.add(task := asyncio.create_task(self._finish_after(waits, replies)))
            task.add_done_callback(_waiting.discard)
        else:
            self._done([self._result(plan, replies[start:stop]) for plan, start, stop in self._plans])

    async def _finish_after(self, waits: dict[int, asyncio.Future[Any]], replies: list[Any]) -> None:
        await asyncio.wait(waits.values(), timeout=max(0, self._job.deadline - monotonic()) + 0.1)
        answers = [replies[start:stop] for _, start, stop in self._plans]
        for index, wait in waits.items():
            if wait.cancel():
                answers[index] = [Unavailable("the node did not catch up with Valkey in time")]
            elif isinstance(error := wait.exception(), Error):
                answers[index] = [error]
            else:
                wait.result()
        self._done([self._result(plan, mine) for (plan, _, _), mine in zip(self._plans, answers, strict=True)])

    def _result(self, plan: Plan | Error, replies: list[Any]) -> Any:
        if isinstance(plan, Error):
            return plan
        if isinstance(plan, Stages):
            if not (error := _failure(replies)):
                return plan.result(replies)
            if plan.failed:
                plan.failed()
            return Unavailable(_cause(error)) if isinstance(error, OutcomeUnknown) else error
        if len(replies) == 1 and not isinstance(replies[0], Error):
            return plan(replies)
        return _failure(replies, type(plan) is Changes) or plan(replies)

    def _held_up(self) -> None:
        """One shard's trouble must not hold back what the others have answered."""
        replies = self._job.results
        answered = len(replies) - replies.count(PENDING)
        if self._early and answered > self._told and monotonic() - self._job.began > LATE_AFTER:
            self._told = answered
            self._early(
                {
                    index: self._result(plan, replies[start:stop])
                    for index, (plan, start, stop) in enumerate(self._plans)
                    if type(plan) is not Stages and PENDING not in replies[start:stop]
                }
            )


class Changes:
    """The plan of a write that spans partitions, of which some may succeed and some fail."""

    def __init__(self, result: Callable[[list[Any]], Any]) -> None:
        self._result = result

    def __call__(self, replies: list[Any]) -> Any:
        return self._result(replies)


def _failure(replies: list[Any], changes: bool = False) -> Error | None:
    errors = [reply for reply in replies if isinstance(reply, Error)]
    if unknown := [error for error in errors if isinstance(error, OutcomeUnknown)]:
        return unknown[0]
    if changes and 0 < len(errors) < len(replies):
        return OutcomeUnknown(f"the write was applied to only some of its keys: {_cause(errors[0])}")
    return errors[0] if errors else None


def _cause(error: Error) -> str:
    return str(error).removesuffix(NOTHING_DONE).removesuffix(MAYBE_DONE)
