"""Feeds and mirrors without `await`."""

import contextlib
import threading
from collections.abc import ItemsView, Iterator, Mapping, ValuesView
from typing import Any, Generic, Self, TypeVar

from seawall.base.quantities import Duration
from seawall.client.feeds import feed, mirror
from seawall.errors import Closed
from seawall.sync.runner import Runner

E = TypeVar("E")
T = TypeVar("T")
Inner = TypeVar("Inner", bound=feed.Feed[Any] | mirror.Mirror[Any])


class _Opened(Generic[Inner]):
    """Opens an asyncio feed or mirror on the fabric's thread, and closes it when it is closed or dropped."""

    def __init__(self, runner: Runner, inner: Inner) -> None:
        self._runner = runner  # keeps the connection open for as long as this lives
        self._worker, self._inner = runner.worker, inner
        self._worker.call(inner.__aenter__)

    def close(self) -> None:
        """Stops receiving from the node. Closing twice does no harm."""
        with contextlib.suppress(Closed):
            self._worker.call(self._inner.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        self._worker.soon(self._inner.close)


class Feed(_Opened[feed.Feed[E]]):
    """The events of a topic or map. It is already open: read it with `for`, and close it or use it in `with`."""

    def __init__(self, runner: Runner, inner: feed.Feed[E]) -> None:
        self._taking = threading.Lock()
        super().__init__(runner, inner)

    @property
    def stats(self) -> feed.FeedStats:
        """The feed's counts and state, as this client sees them."""

        async def read() -> feed.FeedStats:
            return self._inner.stats

        try:
            return self._worker.call(read)
        except Closed:
            return self._inner.stats

    @property
    def current(self) -> bool:
        """Whether it is connected and live, and has handed over what it missed while it was not."""
        return not self._worker.inherited and self._inner.current

    def next(self, timeout: Duration | None = None) -> E:
        """Returns the next event. Raises `TimeoutError` if none comes in time, and `Closed` if the feed is closed."""
        while True:
            if not self._worker.inherited:
                with self._taking:
                    event = self._inner.poll()
                if event is not None:
                    return event
            self._inner.note_handler()
            # Only the waiting is done on the other thread, so an interrupt here never loses an event.
            self._worker.call(lambda: self._inner.wait(timeout))

    def pause(self) -> None:
        """Asks the node to send nothing until `resume`. The feed's policy decides what becomes of events meanwhile."""
        self._worker.call(self._inner.pause)

    def resume(self) -> None:
        """Asks the node to send events again after `pause`."""
        self._worker.call(self._inner.resume)

    def ack(self) -> None:
        """Moves a durable receiver's position past the last event handed over, and waits until that is stored."""
        self._worker.call(self._inner.ack)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> E:
        try:
            return self.next()
        except Closed:
            if self._worker.inherited:
                raise
            raise StopIteration from None


class Mirror(_Opened[mirror.Mirror[T]], Mapping[str, T]):
    """A read-only local copy of a map, complete from the start and kept up to date. Reads never wait, on any thread."""

    @property
    def stale(self) -> bool:
        """Whether it is cut off, behind, being rebuilt or closed. It then holds the map as it last knew it."""
        return self._worker.inherited or self._inner.stale

    def __getitem__(self, key: str) -> T:
        return self._inner[key]

    def __contains__(self, key: object) -> bool:
        return key in self._inner

    def __len__(self) -> int:
        return len(self._inner)

    def __iter__(self) -> Iterator[str]:
        return iter(self._inner)

    def copy(self) -> dict[str, T]:
        """The map at one moment. `items()` and `values()` are views of such a copy."""
        return self._inner.copy()

    def items(self) -> ItemsView[str, T]:
        return self._inner.items()

    def values(self) -> ValuesView[T]:
        return self._inner.values()
