"""A client's requests and feeds, carried over one connection after another.

Requests made in one turn of the loop go out together. One that is unanswered when the connection is lost is sent
again with the same id, by which the node applies it once. Every request ends by its deadline, and its error says
whether anything may have been done.
"""

import asyncio
import contextlib
import logging
import math
from collections import deque
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any, Protocol

import hiredis

from seawall.base import backoff
from seawall.base.limits import MAX_ARGUMENTS, MAX_REQUEST_BYTES, MAX_TIMEOUT_S
from seawall.base.quantities import Duration, format_size, seconds
from seawall.base.tasks import spawn, spawn_restarting
from seawall.client.connection.dialer import Dialer
from seawall.client.connection.stream import Owner, Stream, pack
from seawall.client.connection.window import Window
from seawall.errors import Closed, Denied, Error, Invalid, OutcomeUnknown, Overloaded, Unavailable
from seawall.wire.resp import failures

log = logging.getLogger("seawall.client")

MAX_WAITING = 1_000_000
"""The most requests that may be open, whether sent or not."""
MAX_SENT = 40_000
"""The most requests that may be sent and unanswered. Reads may go a little past this and `MAX_SENT_BYTES`."""
MAX_SENT_BYTES = MAX_REQUEST_BYTES
_WRITE_BYTES = 256 * 1024
_TIMER_SLACK_S = 0.01
_BUSY = "the node has not taken, or not answered, the calls ahead of this one: nothing was done"

Arguments = Sequence[bytes | str | int]


class Receiver(Protocol):
    """An open feed, to which the session passes the frames that the node pushes."""

    def pushed(self, frame: list[Any]) -> None: ...

    def disconnected(self) -> None: ...


class Dependent(Protocol):
    """Something that works in the background, and must be closed before the session is."""

    def disconnected(self) -> None: ...

    async def close(self) -> None: ...


class Request:
    """One call, from when it is made until it is answered or given up. Times are by `time.monotonic`."""

    __slots__ = ("answer", "arguments", "deadline", "id", "name", "on_reply", "sends", "since", "size", "writes")

    id: int
    name: bytes
    arguments: Arguments
    writes: bool
    since: float
    deadline: float
    answer: asyncio.Future[Any]
    sends: int
    """How many times it has been sent. A write that was ever sent may have been applied."""
    size: int
    """Its size in bytes while it is out on the current connection, and otherwise 0."""
    on_reply: Callable[[Any], None] | None
    """Called with a successful reply, before any later frame is read."""


class Session(Owner):
    """Sends a client's requests and matches the replies, and reconnects whenever the connection is lost.

    A request is in `_open` from start to end. It waits in `_unsent`, or as a write in `_parked`, until the node's
    window and the limits on unanswered requests let it go.
    """

    def __init__(self, dialer: Dialer, timeout: float) -> None:
        self.loop = asyncio.get_running_loop()
        self.timeout = timeout
        self.feeds: dict[int, Receiver] = {}
        self.dependents: set[Dependent] = set()
        self.closer: object = None
        """The task or thread that is closing the fabric, or `None`."""
        self.closed = False
        self._dialer = dialer
        self._stream: Stream | None = None
        self._cause = ""  # why there is no stream
        self._denied = False  # whether the cause is that the node refused the token
        self._last_id = 0
        # No write that was sent has an id above `_written`. `_confirmed` is the lowest open id that the node was told.
        self._written = self._confirmed = 0
        self._open: dict[int, Request] = {}  # by id, rising
        self._unsent: deque[Request] = deque()
        self._parked: deque[Request] = deque()  # writes that wait for earlier ones to be answered
        self._sent = self._sent_bytes = 0
        self._window = Window()
        self._held = False  # whether requests wait for the node to read those ahead of them
        self._retries = backoff.RetryBudget(monotonic())
        self._flush_due = False
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = math.inf
        self._keeper: asyncio.Task[None] | None = None
        self._scout: asyncio.Task[None] | None = None

    @property
    def connected(self) -> bool:
        return self._stream is not None

    @property
    def quiet(self) -> bool:
        """Whether the node has missed a heartbeat, or says that it is behind its engine."""
        stream = self._stream
        return stream is None or stream.quiet

    @property
    def ends(self) -> tuple[Any, Any]:
        """The socket addresses of this end of the connection, and of the node's."""
        assert self._stream
        return self._stream.ends

    def disown(self) -> None:
        for dependent in self.dependents:
            dependent.disconnected()
        if self._stream:
            self._stream.disown()

    async def open(self, persist: bool) -> None:
        try:
            self._stream = await self._dialer.dial(self)
        except (Unavailable, Overloaded) as error:
            if not persist:
                raise
            self._cause = str(error)
        self._keeper = spawn_restarting(self._keep_connected, "reconnecting to the fabric")

    async def close(self) -> None:
        """Lets the requests under way finish first."""
        self.closed = True
        try:
            if self._stream and (answers := [r.answer for r in self._open.values() if r.deadline < math.inf]):
                await asyncio.wait(answers)
        finally:
            for request in list(self._open.values()):
                self._give_up(request, Closed("the fabric was closed"))
            for pending in (self._timer, self._keeper, self._scout):
                if pending:
                    pending.cancel()
            if stream := self._stream:
                self.signal(b"SW.BYE")
                stream.close()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(stream.lost.wait(), 1)
                stream.abort("the fabric was closed")
            await self._dialer.close()

    def check_usable(self) -> None:
        """Raises if the fabric is closed or its token is refused.

        Code that carries on through an outage calls this first, since these two conditions will not pass.
        """
        if self.closed:
            raise Closed("the fabric is closed")
        if self._denied:
            raise Denied(self._cause)

    def deadline(self, timeout: Duration | None) -> float:
        """When a call with this timeout, or the default one, must end, by `time.monotonic`."""
        return monotonic() + (self.timeout if timeout is None else checked_timeout(timeout))

    def call(self, name: bytes, arguments: Arguments, writes: bool, timeout: Duration | None) -> asyncio.Future[Any]:
        """Queues a command, and returns a future for its reply."""
        limit = self.timeout if timeout is None else checked_timeout(timeout)
        now = monotonic()
        return self.request(name, arguments, writes, now + limit, now).answer

    def request(
        self, name: bytes, arguments: Arguments, writes: bool, deadline: float, now: float = 0, urgent: bool = False
    ) -> Request:
        """Queues a command, to be sent at the end of this turn of the loop.

        An `urgent` one goes ahead of those that wait. Use that where lateness would make an overload worse, as for the
        renewal of a lease.
        """
        if self.closed:
            raise Closed("the fabric is closed")
        if len(self._open) >= MAX_WAITING:
            raise Overloaded(f"this client has {MAX_WAITING:,} calls waiting")
        request = Request()
        request.id = self._last_id = self._last_id + 1
        request.name, request.arguments, request.writes, request.deadline = name, arguments, writes, deadline
        request.answer = self.loop.create_future()
        request.sends = request.size = 0
        request.since, request.on_reply = now or monotonic(), None
        if self._held and not urgent and self._hopeless(request):
            request.answer.set_exception(Overloaded(_BUSY, backoff.delay(0, deadline - request.since) + 0.1))
            return request
        self._open[request.id] = request
        if urgent:
            self._unsent.appendleft(request)
        else:
            self._unsent.append(request)
        if deadline < self._timer_at:
            self._arm(deadline)
        if not self._flush_due:
            self._flush_due = True
            self.loop.call_soon(self.can_write)
        return request

    def _hopeless(self, request: Request) -> bool:
        """Whether to refuse a new request at once.

        That is so if the queue's oldest has waited for over half of the new one's timeout, and at the node's pace the
        queue will take as long again.
        """
        waited = request.since - self._unsent[0].since if self._unsent else 0
        return (
            2 * min(waited, self._window.time_for(len(self._unsent))) > request.deadline - request.since
            and not self.quiet
        )

    def signal(self, *command: bytes | int) -> None:
        """Sends a command that has no reply, ahead of the requests that wait. With no connection, it is dropped."""
        if self._stream:
            self._stream.write(pack(command))

    # As the stream's owner

    def can_write(self) -> None:
        """Sends as many of the waiting requests as the window and the socket allow."""
        self._flush_due = False
        stream, window = self._stream, self._window
        while stream and not stream.blocked and (self._unsent or self._parked):
            frames, enough, writes, now = [], self._sent_bytes + _WRITE_BYTES, False, monotonic()
            room = window.room(now)
            while room > 0 and self._sent_bytes < enough and (request := self._next_to_send()):
                if frame := self._frame(request, now):
                    frames.append(frame)
                    writes |= request.writes
                    room -= 1
            window.sent += len(frames)
            if writes:
                self._written, self._confirmed = self._last_id, self._lowest_open()
                frames.insert(0, pack((b"SW.DONE", self._confirmed)))
            if window.probe_due(now):
                frames.append(pack((b"SW.MARK", window.sent)))
            if not frames:
                break
            stream.write(b"".join(frames))
        self._held = bool(stream and (self._unsent or self._parked))

    def _next_to_send(self) -> Request | None:
        """The next request, if the limits allow one.

        The node can hold writes for a long time under backpressure, so some room is kept for other calls to pass them.
        """
        unsent, parked = self._unsent, self._parked
        if self._sent < MAX_SENT and self._sent_bytes < MAX_SENT_BYTES:
            return parked.popleft() if parked else unsent.popleft() if unsent else None
        while unsent and unsent[0].writes:
            parked.append(unsent.popleft())
        room = self._sent < MAX_SENT * 6 // 5 and self._sent_bytes < MAX_SENT_BYTES * 3 // 2
        return unsent.popleft() if unsent and room else None

    def heartbeat(self) -> None:
        """Confirms the answered writes, so that the node need not keep their results until the next write."""
        lowest_open = self._lowest_open()
        if self._written and self._confirmed <= self._written and self._confirmed < lowest_open:
            self._confirmed = lowest_open
            self.signal(b"SW.DONE", lowest_open)

    def _lowest_open(self) -> int:
        """The id below which no write will be sent again.

        It passes over requests with no deadline, which are never writes and may wait for a long time.
        """
        return next((id for id, request in self._open.items() if request.deadline < math.inf), self._last_id + 1)

    def _frame(self, request: Request, now: float) -> bytes | None:
        """Encodes a request and counts it as sent. Returns `None` if it is cancelled, too late or too large."""
        if request.answer.done():
            self._open.pop(request.id, None)
            return None
        # The node gives up a little before the client does, so that its "nothing was done" arrives in time.
        left = request.deadline - now
        if self._held and not request.sends:
            waited = now - request.since
            if left < max(waited / 4, min(3 * self._window.round_trip, 3 * waited)):
                self._give_up(request, Overloaded(_BUSY, backoff.delay(0, waited) + 0.1))
                return None
        allowed = int(1000 * min(left - (left / 5 if left < 2.5 else 0.5), MAX_TIMEOUT_S)) if left > 0 else 0
        frame = pack((request.name, request.id, allowed, *request.arguments))
        if len(frame) > MAX_REQUEST_BYTES or len(request.arguments) + 3 > MAX_ARGUMENTS:
            limit = f"{format_size(MAX_REQUEST_BYTES)} and a million entries"
            self._give_up(request, Invalid(f"one call may carry {limit}: split this one"))
            return None
        request.sends += 1
        request.size = len(frame)
        self._sent += 1
        self._sent_bytes += request.size
        return frame

    def frames_received(self, frames: list[Any]) -> None:
        sent = self._sent
        for frame in frames:
            if type(frame[0]) is not int:
                if len(frame) == 1:
                    self._node_says(frame[0])
                elif frame[0] == b"read":
                    self._window.granted(frame[1], frame[2], monotonic())
                elif feed := self.feeds.get(frame[1]):
                    feed.pushed(frame)
            elif request := self._open.pop(frame[0], None):
                self._sent -= 1
                self._sent_bytes -= request.size
                if request.answer.done():
                    continue
                result = frame[1]
                if type(result) is hiredis.ReplyError:
                    request.answer.set_exception(_failure(request, str(result)))
                    continue
                if request.on_reply:
                    request.on_reply(result)
                request.answer.set_result(result)
        self._retries.answers += max(0, sent - self._sent)
        if (self._unsent or self._parked) and not self._flush_due:
            self.can_write()

    def _node_says(self, word: bytes) -> None:
        """Takes the node's heartbeat. Any word but `ping` means that it is behind its engine, or cut off from it."""
        if stream := self._stream:
            stream.behind = word != b"ping"
            if word == b"cut-off" and len(self._dialer.address.nodes) > 1 and not self._scout:
                self._scout = spawn(self._leave_if_better(stream), "the search for a better node", self.loop)

    async def _leave_if_better(self, stream: Stream) -> None:
        """Drops the connection if another node can reach the engine.

        It checks first because moving costs each watcher a snapshot, and gains nothing if the engine is down for all.
        """
        try:
            if await self._dialer.find_sound_node() and stream.behind:
                stream.abort("the node cannot reach its engine")
        finally:
            self._scout = None

    def stream_lost(self, stream: Stream, cause: str) -> None:
        if stream is not self._stream:
            return
        self._stream, self._cause = None, cause
        if self._scout:
            self._scout.cancel()
        unanswered = [request for request in self._open.values() if request.size and request.deadline < math.inf]
        if unanswered and not self._retries.spend(monotonic()):
            for request in unanswered:
                self._give_up(request, Unavailable(f"too many connections in a row were lost ({cause})"))
        self._sent = self._sent_bytes = self._confirmed = 0
        self._window, self._held = Window(), False
        for request in self._open.values():
            request.size = 0
        self._unsent, self._parked = deque(self._open.values()), deque()
        feeds, self.feeds = self.feeds, {}
        if not self.closed:
            for feed in feeds.values():
                feed.disconnected()
        for dependent in list(self.dependents):
            dependent.disconnected()

    async def _keep_connected(self) -> None:
        stream, attempt = self._stream, 0
        while True:
            since = monotonic()
            if stream:
                await stream.lost.wait()
            log.warning("lost the connection to %s (%s); reconnecting", self._dialer.address, self._cause)
            attempt = 0 if monotonic() - since > backoff.CAP_S else attempt
            while not self._stream:
                await asyncio.sleep(backoff.delay(attempt))
                attempt += 1
                try:
                    self._stream = stream = await self._dialer.dial(self)
                    self._denied = False
                except (Unavailable, Overloaded) as error:
                    self._cause, self._denied = str(error), False
                except Denied as error:
                    self._cause, self._denied = str(error), True
                    for request in list(self._open.values()):
                        self._give_up(request, Denied(self._cause))
            log.info("reconnected to %s", self._dialer.address)
            self.can_write()

    def _arm(self, deadline: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer_at = deadline
        self._timer = self.loop.call_later(max(deadline - monotonic(), _TIMER_SLACK_S), self._expire)

    def _expire(self) -> None:
        """Fails the requests that are past their deadlines, and sets the timer for the next."""
        now, self._timer_at = monotonic(), math.inf
        cause = "the node did not answer in time" if self._stream else f"there is no connection ({self._cause})"
        for request in [request for request in self._open.values() if request.deadline <= now]:
            busy = self._held and not (request.sends or self.quiet)
            self._give_up(request, Overloaded(_BUSY) if busy else Unavailable(cause))
        if len(self._unsent) + len(self._parked) > 2 * len(self._open):
            self._parked = deque(request for request in self._parked if request.id in self._open)
            self._unsent = deque(request for request in self._unsent if request.id in self._open)
        if (soonest := min((request.deadline for request in self._open.values()), default=math.inf)) < math.inf:
            self._arm(max(soonest, now + len(self._open) / 1e6))
        self.can_write()

    def _give_up(self, request: Request, error: Error) -> None:
        """Fails a request. For a write that has been sent, the error becomes `OutcomeUnknown`."""
        del self._open[request.id]
        self._sent -= bool(request.size)
        self._sent_bytes -= request.size
        if request.writes and request.sends:
            error = OutcomeUnknown(f"{error}, so the write may or may not have been applied")
        if not request.answer.done():
            request.answer.set_exception(error)


def checked_timeout(timeout: Duration) -> float:
    if (limit := seconds(timeout, "timeout")) > MAX_TIMEOUT_S:
        raise Invalid(f"timeout may be {MAX_TIMEOUT_S:g} seconds at most, and is {limit:g}")
    return limit


def _failure(request: Request, text: str) -> Error:
    """The error for a reply. A refusal of a write that was sent twice says nothing about the first attempt."""
    error = failures.from_text(text)
    if isinstance(error, Overloaded | Unavailable | Denied) and request.writes and request.sends > 1:
        return OutcomeUnknown(
            f"the write was sent on a connection that was lost, and was refused when sent again: {error}"
        )
    return error
