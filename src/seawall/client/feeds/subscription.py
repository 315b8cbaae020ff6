"""A feed's subscription on the node. After a reconnection it is made again, from the same position."""

import asyncio
import contextlib
import math
from collections.abc import Callable
from contextvars import ContextVar
from time import monotonic
from typing import Any, NamedTuple

from seawall.base import backoff
from seawall.base.futures import done, optional
from seawall.client.codec import Codec, to_text
from seawall.client.connection.session import Arguments, Request, Session
from seawall.client.feeds.inbox import Inbox
from seawall.client.feeds.options import FeedOptions
from seawall.errors import Error, Full, OutcomeUnknown, Overloaded, TooSlow, Unavailable
from seawall.events import Policy, State
from seawall.wire.resp import failures
from seawall.wire.resp.framing import LATE_AFTER_S

_handling: ContextVar[tuple["Subscription", ...]] = ContextVar("handling", default=())
"""The `block` feeds that this task or thread reads."""

_new_readers: dict["Subscription", asyncio.Task[Any]] = {}
"""The `block` feeds whose last read was a task's first, with that task.

If the task has ended, as those of `asyncio.wait_for` do, any writer may be the feed's handler.
"""


class ReceiverHealth(NamedTuple):
    """The receiver's state and lag, as the node last reported them."""

    state: State = "live"
    reason: str = ""
    lag_events: int = 0
    lag_seconds: float = 0.0


class Subscription:
    """Asks the node for a feed, passes its pushes to the inbox, and asks again when it is interrupted."""

    def __init__(self, session: Session, options: FeedOptions, codec: Codec, on_news: Callable[[], None]) -> None:
        self.inbox = Inbox(codec, options.is_map, self._send_credit, self._resync)
        self.health = ReceiverHealth()
        self.policy: Policy | None = None
        """Known once the node has first answered."""
        self.claim = 0
        self.error: Error | None = None
        """Why the feed has ended, for the application to get once the inbox is empty."""
        self._session, self._options, self._on_news = session, options, on_news
        self._id = 0  # on the current connection
        self._request: Request | None = None
        self._paused = self.ended = False

    @property
    def connected(self) -> bool:
        return bool(self._id)

    @property
    def late(self) -> bool:
        """Whether this is a watch that the node last reported as `LATE_AFTER_S` or more behind."""
        return self._options.is_map and self.health.lag_seconds >= LATE_AFTER_S

    def open(self, deadline: float) -> asyncio.Future[Any]:
        since, paused = self.inbox.resume_after if self.policy else self._options.since, self._paused
        name, arguments = self._command(since)
        self._request = request = self._session.request(name, arguments, False, deadline)
        id = request.id  # so that the callback does not refer to the request that holds it

        def opened(reply: dict[bytes, Any]) -> None:
            self._id, self.policy, self.claim = id, reply[b"on_slow"].decode(), reply[b"claim"]
            self.health = ReceiverHealth()
            self._session.feeds[id] = self
            self._opened(reply, since)
            if paused != self._paused:
                self.set_paused(self._paused)

        request.on_reply = opened
        return request.answer

    def set_paused(self, paused: bool) -> asyncio.Future[None]:
        self._paused = paused
        if not self._id:
            return done()  # the next subscription carries it
        return optional(self._session.call(b"SW.PAUSE" if paused else b"SW.RESUME", [self._id], False, None))

    def note_handler(self) -> None:
        """Marks the current task or thread as this `block` feed's handler.

        The feed makes no progress while its handler waits for a write, so `write` must know of it.
        """
        if self.policy != "block" or self.ended:
            return
        _new_readers.pop(self, None)
        if self not in (handled := _handling.get()):
            _handling.set((*(each for each in handled if not each.ended), self))
            with contextlib.suppress(RuntimeError):  # a thread with no loop
                if task := asyncio.current_task():
                    _new_readers[self] = task

    def awaits(self, session: Session, is_map: bool, feed: bytes, request: Request) -> None:
        """Tells the node that this feed's handler is waiting for `request`, if that writes to the same feed.

        Credit is reported first. The node can then let the write go ahead, and not hold it for this receiver.
        """
        if self._id and (session, is_map, feed) == (self._session, self._options.is_map, self._options.feed):
            self.inbox.report(monotonic())
            session.signal(b"SW.AHEAD", self._id, request.id)

    def end(self) -> None:
        _new_readers.pop(self, None)
        if request := self._request:
            request.answer.cancel()
            self._session.feeds.pop(request.id, None)
            self._session.signal(b"SW.UNSUBSCRIBE", request.id)
        self._id, self._request, self.ended = 0, None, True

    def close(self) -> None:
        """Ends it for good, and drops the callbacks that would keep the feed and its buffer in a reference cycle."""
        self.end()
        self._on_news = lambda: None
        self.inbox.detach()

    def pushed(self, frame: list[Any]) -> None:
        if frame[0] == b"state":
            self.health = ReceiverHealth(frame[2].decode(), to_text(frame[3]), frame[4], frame[6] / 1000)
        elif frame[0] == b"epoch":
            self.inbox.use_epoch(frame[2])
        elif frame[0] == b"end":
            del self._session.feeds[self._id]
            self._ended_with(failures.from_text(to_text(frame[2])), 0)
        else:
            self.inbox.receive(frame, monotonic())
            self._on_news()

    def disconnected(self, attempt: int = 0) -> None:
        self._id = 0
        if self.ended or self._session.closed:
            return

        def answered(answer: asyncio.Future[Any]) -> None:
            error = None if answer.cancelled() else answer.exception()
            if isinstance(error, Error):
                self._ended_with(error, attempt + 1)

        self.open(math.inf).add_done_callback(answered)

    def _ended_with(self, error: Error, attempt: int) -> None:
        """Subscribes again after a backoff if the error is temporary, and otherwise ends the feed."""
        if isinstance(error, Overloaded | Full | Unavailable | OutcomeUnknown):
            self._id = 0
            self._session.loop.call_later(backoff.delay(attempt), self.disconnected, attempt)
        else:
            self._fail(error)

    def _command(self, since: str | None) -> tuple[bytes, Arguments]:
        return self._options.command(since, self.claim, self._paused)

    def _opened(self, reply: dict[bytes, Any], since: str | None) -> None:
        self.inbox.resume_after = since
        self.inbox.opened(reply, monotonic())

    def _send_credit(self, taken: int, window: int, stale: int) -> None:
        if self._id:
            self._session.signal(b"SW.CREDIT", self._id, taken, window, stale)

    def _resync(self) -> None:
        if self._id:
            self._session.signal(b"SW.RESYNC", self._id)
        elif isinstance(self.error, TooSlow):
            self.error.position = None  # resuming there would skip what was discarded

    def _fail(self, error: Error) -> None:
        if isinstance(error, TooSlow):
            error.position = self.inbox.resume_after
        self.error = error
        self.end()
        self._on_news()


def write(
    session: Session, is_map: bool, feed: bytes, name: bytes, arguments: Arguments, deadline: float
) -> asyncio.Future[Any]:
    """Requests a write to a map or topic, in such a way that the caller's own `block` feed cannot deadlock it."""
    request = session.request(name, arguments, True, deadline)
    handled = _handling.get()
    if _new_readers:
        handled = (*handled, *(each for each, task in _new_readers.copy().items() if task.done()))
    for subscription in handled:
        subscription.awaits(session, is_map, feed, request)
    return request.answer
