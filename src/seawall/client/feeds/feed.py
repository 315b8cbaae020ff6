"""A subscription or a watch, as its application sees it: one stream of events, whatever happens to the connection."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Generator
from time import monotonic
from typing import Any, Generic, Self, TypeVar

from msgspec import Struct

from seawall.base.quantities import Duration, seconds
from seawall.client.codec import Codec
from seawall.client.connection.session import Session
from seawall.client.feeds.acks import Acks
from seawall.client.feeds.options import FeedOptions
from seawall.client.feeds.subscription import Subscription
from seawall.errors import Closed, Error, Invalid
from seawall.events import Policy, State

E = TypeVar("E")

REPORT_EVERY_S = 0.1
YIELD_EVERY_S = 0.02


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
    """A stream of a topic's messages or a map's changes. Open it with `async with`, and read it with `async for`."""

    def __init__(self, session: Session, feeds: set["Feed[Any]"], codec: Codec, options: FeedOptions) -> None:
        self._session, self._open_feeds, self._timeout = session, feeds, options.timeout
        self._subscription = _subscription_for(options)(session, options, codec, self._wake)
        self._inbox = self._subscription.inbox
        self._ready = self._inbox.ready
        self._acks = None if options.durable is None else Acks(session, options.feed, options.durable)
        self._started = self._closed = False
        self._handed: Any = None  # the last event handed to the application
        self._finished: Any = None  # the last event that the application has finished with
        self._waiters: list[asyncio.Future[None]] = []
        self._timer: asyncio.TimerHandle | None = None
        self._yield_at = 0.0

    @property
    def stats(self) -> FeedStats:
        inbox, subscription = self._inbox, self._subscription
        state, reason, lag_events, lag_seconds = subscription.health
        return FeedStats(
            state="gone" if self._closed or subscription.error else state,
            reason=str(subscription.error or reason),
            connected=subscription.connected,
            policy=subscription.policy,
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
        """Whether it is connected and live, and has handed over what it missed while it was not.

        A watch is also not current while the node finds it half a second behind, as when many keys expire at once.
        """
        subscription = self._subscription
        live = subscription.connected and subscription.health.state == "live" and not subscription.late
        return live and self._inbox.caught_up and not self._session.quiet

    @property
    def awaits_snapshot(self) -> bool:
        """Whether the node has accepted the watch, is being heard from, and has not yet begun its snapshot."""
        return self._subscription.connected and self._inbox.awaits_reset and not self._session.quiet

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
        try:
            event: E = self._ready.popleft()
        except IndexError:  # they expired just now
            return None
        self._handed = event
        return event

    async def wait(self, timeout: Duration | None = None) -> None:
        """Waits until an event is at hand. It raises as `next` does."""
        try:
            async with asyncio.timeout(None if timeout is None else seconds(timeout, "timeout")):
                await self._get_ready()
        except StopAsyncIteration:
            raise Closed("the feed is closed") from None

    def note_handler(self) -> None:
        """Marks the calling thread as the feed's handler. It is for a thread that calls `poll` while another waits."""
        self._subscription.note_handler()

    def pause(self) -> asyncio.Future[None]:
        """Asks the node to send nothing until `resume`; the policy covers the interval. Awaiting it is optional."""
        return self._subscription.set_paused(True)

    def resume(self) -> asyncio.Future[None]:
        return self._subscription.set_paused(False)

    def ack(self) -> asyncio.Future[Any]:
        """Moves a durable receiver's position past the last event handed over. Await it to know that it is stored."""
        if self._acks is None:
            raise Invalid("ack() needs a durable receiver: subscribe with durable=")
        self._finished = self._handed
        return self._acks.store(self._subscription.claim, self._position)

    async def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._open_feeds.discard(self)
        self._wake()
        if self._timer:
            self._timer.cancel()
        self._inbox.report(monotonic())
        self._subscription.close()
        if self._acks and self._session.connected and not self._session.closed:
            with contextlib.suppress(Error):  # at least once: what is not stored is sent again
                await self._acks.store(self._subscription.claim, self._position)

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        if self._closed:
            raise Closed("the feed is closed: subscribe again")
        if not self._started:
            self._started = True
            self._open_feeds.add(self)
            try:
                await self._subscription.open(self._session.deadline(self._timeout))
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
        self.note_handler()
        if monotonic() > self._yield_at:
            await asyncio.sleep(0)  # a full buffer must not keep the loop from heartbeats and other tasks
            self._yield_at = monotonic() + YIELD_EVERY_S
        while not self._closed:
            if not self._timer:
                self._timer = self._session.loop.call_later(REPORT_EVERY_S, self._report)
            inbox, now = self._inbox, monotonic()
            if now > inbox.expires:
                inbox.put_back()
            if self._ready or inbox.refill(now):
                self._yield_at = min(self._yield_at, inbox.expires)  # one look at the clock serves for both
                return
            if self._subscription.error:
                raise self._subscription.error
            if self._acks and not all(waiter.done() for waiter in self._waiters):
                raise Invalid(
                    "a durable feed has one consumer, since asking for an event acknowledges the last: "
                    "another task or thread is already waiting on this one"
                )
            waiter = self._session.loop.create_future()
            self._waiters.append(waiter)
            try:
                await waiter
            finally:
                self._waiters.remove(waiter)
            self._yield_at = monotonic() + YIELD_EVERY_S
        raise StopAsyncIteration

    def _wake(self) -> None:
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)

    def _report(self) -> None:
        """Sends credit and any acknowledgement, and sets the timer again while there is more to send."""
        self._timer = None
        self._yield_at = 0.0  # so that the next event taken sets this timer again
        subscription, again = self._subscription, self._inbox.unreported
        if self._acks and not (subscription.error or self._session.closed):
            again |= self._acks.keep_up(subscription.claim, self._position)
        if again:
            self._timer = self._session.loop.call_later(REPORT_EVERY_S, self._report)
        self._inbox.report(monotonic())

    @property
    def _position(self) -> str | None:
        return None if self._finished is None else str(self._finished.position)


def _subscription_for(options: FeedOptions) -> type[Subscription]:
    if options.transport == "tcp":
        return Subscription
    from seawall.client.udp.subscription import DatagramSubscription  # with its cipher, which takes long to load

    return DatagramSubscription
