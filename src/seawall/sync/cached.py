"""`fabric.cached` without `await`. The function stays plain or async, and runs where its caller does."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any, ParamSpec, Protocol, TypeVar, overload

from seawall.client import cached
from seawall.client.loading import Loading
from seawall.sync.runner import Errand, Runner, Worker

P = ParamSpec("P")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)


class Cached(Protocol[P, R_co]):
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...

    def invalidate(self, *args: P.args, **kwargs: P.kwargs) -> bool: ...


class Decorator(Protocol):
    @overload
    def __call__(self, function: Callable[P, Coroutine[Any, Any, R]], /) -> cached.Cached[P, R]: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, function: Callable[P, R], /) -> Cached[P, R]: ...


async def _run_on(loop: asyncio.AbstractEventLoop, work: Callable[[], Coroutine[Any, Any, R]], every: float) -> R:
    """It counts as cancelled if that loop stops, since the lease would otherwise be renewed for ever."""
    outcome: asyncio.Future[R] = asyncio.get_running_loop().create_future()

    def settle(task: asyncio.Task[R]) -> None:
        if task.cancelled():
            outcome.cancel()
        elif not outcome.done():
            outcome.set_exception(error) if (error := task.exception()) else outcome.set_result(task.result())

    def start() -> None:
        tasks.append(task := loop.create_task(work()))
        task.add_done_callback(partial(_tell, outcome.get_loop(), settle))

    tasks: list[asyncio.Task[R]] = []
    _tell(loop, start)
    try:
        while loop.is_running() and not outcome.done():
            await asyncio.wait([outcome], timeout=every)
        outcome.cancel()
        return outcome.result()
    finally:
        _tell(loop, lambda: [task.cancel() for task in tasks])


def _tell(loop: asyncio.AbstractEventLoop, *call: Any) -> None:
    with contextlib.suppress(RuntimeError):  # it is closed
        loop.call_soon_threadsafe(*call)


def wrap(function: cached.Function, runner: Runner) -> Any:
    def loading(worker: Worker) -> Loading:
        session = worker.fabric.session()
        assert session
        return function.loading(session)

    def call(*args: Any, **kwargs: Any) -> Any:
        worker, key = runner.worker, function.key(args, kwargs)

        def attempt() -> bytes | Exception:
            try:
                return function.compute(args, kwargs)
            except Exception as error:  # for all who wait, and not just for this thread
                return error

        async def compute(errand: Errand) -> bytes:
            outcome: bytes | Exception = await errand(attempt)
            if isinstance(outcome, Exception):
                raise outcome
            return outcome

        def get(errand: Errand) -> Awaitable[bytes]:
            refresh = partial(function.compute_async, args, kwargs)
            return loading(worker).get(key, partial(compute, errand), refresh, tied=True)

        return function.decode(worker.call_with_errands(get))

    def invalidate(*args: Any, **kwargs: Any) -> bool:
        worker, key = runner.worker, function.keys.of(args, kwargs, partly=True)
        return worker.call(lambda: loading(worker).invalidate(key))

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        worker, key, loop = runner.worker, function.key(args, kwargs), asyncio.get_running_loop()

        compute = partial(_run_on, loop, partial(function.compute_async, args, kwargs), function.lease / 10)
        answer = worker.submit(lambda: loading(worker).get(key, compute, compute))
        return function.decode(await asyncio.wrap_future(answer))

    async def invalidate_async(*args: Any, **kwargs: Any) -> bool:
        worker, key = runner.worker, function.keys.of(args, kwargs, partly=True)
        return await asyncio.wrap_future(worker.submit(lambda: loading(worker).invalidate(key)))

    return function.dress(call_async, invalidate_async) if function.is_async else function.dress(call, invalidate)
