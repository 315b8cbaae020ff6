"""A subscription or a watch, as its application sees it: one stream of events, whatever happens to the connection."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Generator
from time import monotonic
from typing import Any, Generic, Self, TypeVar

from msgspec import Struct

from seawall.client import backoff
from seawall.client.codec import Codec, to_text
from seawall.client.inbox import Inbox
from seawall.client.options import FeedOptions
from seawall.client.session import Request, Session
from seawall.errors import Closed, Error, Full, Invalid, Overloaded, TooSlow
from seawall.events import Policy, State
from seawall.wire import failures
from seawall.wire.quantities import Duration, seconds

E = TypeVar("E")

REPORT_EVERY = 0.1
YIELD_EVERY = 0.02


class FeedStats(Struct, frozen=True, kw_only=True):
    """A feed's own figures. The counts run across reconnections, and leave out the entries of snapshots."""

    state: State
    reason: str
    connected: bool
    policy: Policy | None
    delivered: int
    conflated: int
    lost: int
    resets: int
    buffered: int
    """Received, and not yet asked for."""
    lag_events: int
    """As the node last reported it. While the feed is live it reports none, and this is what is buffered."""
    lag_seconds: float


class Feed(Generic[E]):
    """Open it with `async with`, and read it with `async for`."""

    def __init__(self, session: Session, feeds: set["Feed[Any]"], codec: Codec, options: FeedOptions) -> None:
        self._session, self._open_feeds, self._options = session, feeds, options
        self._inbox = Inbox(codec, options.is_map, self._send_credit)
        self._ready = self._inbox.ready
        self._id = 0  # of the subscription on the current connection
        self._request: Request | None = None
        self._started = self._paused = self._closed = False
        self._error: Error | None = None  # raised once the buffer is empty
        self._policy: Policy | None = None
        self._state: tuple[State, str, int, float] = "live", "", 0, 0.0
        self._claim = 0
        self._handed: Any = None  # the last event handed to the application
        self._finished: Any = None  # the last after which it asked for more
        self._acked: Any = None
        self._ack: asyncio.Future[Any] | None = None
        self._waiters: list[asyncio.Future[None]] = []
        self._timer: asyncio.TimerHandle | None = None
        self._yield_at = 0.0

    @property
    def stats(self) -> FeedStats:
        inbox, (state, reason, lag_events, lag_seconds) = self._inbox, self._state
        return FeedStats(
            state="gone" if self._closed or self._error else state,
            reason=str(self._error or reason),
            connected=bool(self._id),
            policy=self._policy,
            delivered=inbox.delivered,
            conflated=inbox.conflated,
            lost=inbox.lost,
            resets=inbox.resets,
            buffered=inbox.buffered,
            lag_events=inbox.buffered if state == "live" else lag_events,
            lag_seconds=0.0 if state == "live" else lag_seconds,
        )

    @property
    def current(self) -> bool:
        """Whether it is connected and live, and has handed over what it missed while it was not."""
        return bool(self._id) and self._state[0] == "live" and self._inbox.caught_up and not self._session.quiet

    async def next(self, timeout: Duration | None = None) -> E:
        """The next event. Raises `TimeoutError` if none comes in time, and `Closed` if the feed is closed."""
        while (event := self.poll()) is None:
            await self.wait(timeout)
        return event

    def poll(self) -> E | None:
        """The next event if it is at hand. After `None`, call `wait`. It may be called from another thread."""
        self._finished = self._handed
        if not self._ready or monotonic() > self._yield_at or self._closed:
            return None
        event: E = self._ready.popleft()
        self._handed = event
        return event

    async def wait(self, timeout: Duration | None = None) -> None:
        """Waits until an event is at hand. It raises as `next` does."""
        try:
            async with asyncio.timeout(None if timeout is None else seconds(timeout, "timeout")):
                await self._get_ready()
        except StopAsyncIteration:
            raise Closed("the feed is closed") from None

    def pause(self) -> asyncio.Future[None]:
        """Asks the node to send nothing until `resume`; the policy covers the interval. Awaiting it is optional."""
        self._paused = True
        return self._tell_paused()

    def resume(self) -> asyncio.Future[None]:
        self._paused = False
        return self._tell_paused()

    def ack(self) -> asyncio.Future[Any]:
        """Moves a durable receiver's position past the last event handed over. Await it to know that it is stored."""
        if self._options.durable is None:
            raise Invalid("ack() needs a durable receiver: subscribe with durable=")
        self._finished = self._handed
        return self._store_position()

    async def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._open_feeds.discard(self)
        self._wake()
        if self._timer:
            self._timer.cancel()
        self._inbox.report(monotonic())
        self._unsubscribe()
        if self._claim and self._session.connected and not self._session.closed:
            with contextlib.suppress(Error):  # at least once: what is not stored is sent again
                await self._store_position()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        if self._closed:
            raise Closed("the feed is closed: subscribe again")
        if not self._started:
            self._started = True
            self._open_feeds.add(self)
            try:
                await self._subscribe(self._session.deadline(self._options.timeout))
            except BaseException:
                await self.close()
                raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def __aiter__(self) -> AsyncIterator[E]:
        return self if self._started else self._open_and_read()

    async def _open_and_read(self) -> AsyncIterator[E]:
        async with self:
            async for event in self:
                yield event

    async def __anext__(self) -> E:
        self._finished = self._handed
        if not self._ready or monotonic() > self._yield_at or self._closed:
            await self._get_ready()
        self._handed = event = self._ready.popleft()
        return event  # type: ignore[no-any-return]

    async def _get_ready(self) -> None:
        if not self._started:
            raise Invalid("the feed is not open: use it in `async with`, or await it")
        if monotonic() > self._yield_at:
            await asyncio.sleep(0)  # a full buffer must not keep the loop from heartbeats and other tasks
            self._yield_at = monotonic() + YIELD_EVERY
        while not self._closed:
            if not self._timer:
                self._timer = self._session.loop.call_later(REPORT_EVERY, self._report)
            if self._ready or self._inbox.refill(monotonic()):
                return
            if self._error:
                raise self._error
            waiter = self._session.loop.create_future()
            self._waiters.append(waiter)
            try:
                await waiter
            finally:
                self._waiters.remove(waiter)
            self._yield_at = monotonic() + YIELD_EVERY
        raise StopAsyncIteration

    def _wake(self) -> None:
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)

    def _report(self) -> None:
        self._timer = None
        self._yield_at = 0.0  # so that the next event taken sets this timer again
        unacked = self._claim and self._finished is not self._acked and not (self._error or self._session.closed)
        if unacked or self._inbox.unreported:
            self._timer = self._session.loop.call_later(REPORT_EVERY, self._report)
        self._inbox.report(monotonic())
        if unacked and (not self._ack or self._ack.done()):
            self._store_position()

    def _send_credit(self, taken: int, window: int, stale: int) -> None:
        if self._id:
            self._session.signal(b"SW.CREDIT", self._id, taken, window, stale)

    def _store_position(self) -> asyncio.Future[Any]:
        event = self._finished
        if event is None or (event is self._acked and self._ack):
            return asyncio.shield(self._ack) if self._ack else self._done()

        def answered(answer: asyncio.Future[Any]) -> None:
            if answer.exception() and self._acked is event:
                self._acked = None
                if not (self._timer or self._closed):
                    self._timer = self._session.loop.call_later(1, self._report)

        arguments = self._options.feed, self._options.durable or b"", self._claim, event.position
        self._acked, self._ack = event, self._session.call(b"SW.ACK", arguments, True, None)
        self._ack.add_done_callback(answered)
        return _quiet(asyncio.shield(self._ack))

    def _tell_paused(self) -> asyncio.Future[None]:
        if not self._id:
            return self._done()  # the next subscription carries it
        return _quiet(self._session.call(b"SW.PAUSE" if self._paused else b"SW.RESUME", [self._id], False, None))

    def _done(self) -> asyncio.Future[None]:
        done = self._session.loop.create_future()
        done.set_result(None)
        return done

    def _subscribe(self, deadline: float) -> asyncio.Future[Any]:
        since = self._inbox.resume_after if self._policy else self._options.since
        paused = self._paused
        name, arguments = self._options.command(since, self._claim, paused)
        self._request = request = self._session.request(name, arguments, False, deadline)

        def opened(reply: dict[bytes, Any]) -> None:
            if not self._policy:
                self._inbox.resume_after = since
            self._id, self._policy, self._claim = request.id, reply[b"on_slow"].decode(), reply[b"claim"]
            self._state = "live", "", 0, 0.0
            self._session.feeds[request.id] = self
            self._inbox.opened(reply, monotonic())
            if paused != self._paused:
                self._tell_paused()

        request.on_reply = opened
        return request.answer

    def _unsubscribe(self) -> None:
        if request := self._request:
            request.answer.cancel()
            self._session.feeds.pop(request.id, None)
            self._session.signal(b"SW.UNSUBSCRIBE", request.id)
        self._id, self._request = 0, None

    # As the session's receiver

    def pushed(self, frame: list[Any]) -> None:
        if frame[0] == b"state":
            self._state = frame[2].decode(), to_text(frame[3]), frame[4], frame[6] / 1000
        elif frame[0] == b"end":
            self._fail(failures.from_text(to_text(frame[2])))
        else:
            self._inbox.receive(frame, monotonic())
            self._wake()

    def disconnected(self, attempt: int = 0) -> None:
        self._id = 0
        if self._closed or self._session.closed:
            return

        def answered(answer: asyncio.Future[Any]) -> None:
            error = None if answer.cancelled() else answer.exception()
            if isinstance(error, Overloaded | Full):
                self._session.loop.call_later(backoff.delay(attempt + 1), self.disconnected, attempt + 1)
            elif isinstance(error, Error):
                self._fail(error)

        self._subscribe(math.inf).add_done_callback(answered)

    def _fail(self, error: Error) -> None:
        if isinstance(error, TooSlow):
            error.position = self._inbox.resume_after
        self._error = error
        self._unsubscribe()
        self._wake()


def _quiet(future: asyncio.Future[Any]) -> asyncio.Future[Any]:
    """For a future that the caller need not await: its failure is not logged as never retrieved."""
    future.add_done_callback(lambda done: done.cancelled() or done.exception())
    return future
