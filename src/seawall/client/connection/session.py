"""Drives a `SessionCore` on asyncio: it dials and reconnects, moves the bytes, and keeps the timer.

Requests made in one turn of the loop go out together.
"""

import asyncio
import contextlib
import logging
from collections.abc import Sequence
from time import monotonic
from typing import Any, Protocol

from seawall.base import backoff
from seawall.base.quantities import Duration
from seawall.base.tasks import spawn, spawn_restarting
from seawall.client.connection.core import Driver, Request, SessionCore
from seawall.client.connection.dialer import Dialer
from seawall.client.connection.stream import Owner, Stream
from seawall.errors import Closed, Denied, Overloaded, Unavailable

log = logging.getLogger("seawall.client")

_TIMER_SLACK_S = 0.01

Arguments = Sequence[bytes | str | int]


class Dependent(Protocol):
    """Something that works in the background, and must be closed before the session is."""

    def disconnected(self) -> None: ...

    async def close(self) -> None: ...


class Session(Driver, Owner):
    """A client's link to its fabric. It reconnects whenever the connection is lost.

    Compiled code makes its requests on `core` itself.
    """

    def __init__(self, dialer: Dialer, timeout: float) -> None:
        self.loop = asyncio.get_running_loop()
        self.core = SessionCore(self, self.loop.create_future, timeout)
        self.timeout, self.feeds = timeout, self.core.feeds
        self.dependents: set[Dependent] = set()
        self.closer: object = None
        """The task or thread that is closing the fabric, or `None`."""
        self._dialer = dialer
        self._stream: Stream | None = None
        self._cause = ""  # why there is no stream
        self._denied = False  # whether the cause is that the node refused the token
        self._timer: asyncio.TimerHandle | None = None
        self._keeper: asyncio.Task[None] | None = None
        self._scout: asyncio.Task[None] | None = None

    @property
    def closed(self) -> bool:
        return self.core.closed

    @property
    def connected(self) -> bool:
        return self._stream is not None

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
            await self._dial()
        except (Unavailable, Overloaded) as error:
            if not persist:
                raise
            self._cause = str(error)
        self._keeper = spawn_restarting(self._keep_connected, "reconnecting to the fabric")

    async def close(self) -> None:
        """Lets the requests under way finish first."""
        self.core.closed = True
        try:
            if self._stream and (answers := self.core.answers_due()):
                await asyncio.wait(answers)
        finally:
            self.core.fail_all(Closed, "the fabric was closed")
            self.core.detach()
            for pending in (self._timer, self._keeper, self._scout):
                if pending:
                    pending.cancel()
            if stream := self._stream:
                self.signal(b"SW.BYE")
                self.write_signals()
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
        return self.core.deadline(timeout)

    def call(self, name: bytes, arguments: Arguments, writes: bool, timeout: Duration | None) -> asyncio.Future[Any]:
        """Queues a command, and returns a future for its reply."""
        answer: asyncio.Future[Any] = self.core.call(name, list(arguments), writes, timeout).answer
        return answer

    def request(
        self, name: bytes, arguments: Arguments, writes: bool, deadline: float, urgent: bool = False
    ) -> Request:
        """Queues a command, to be sent at the end of this turn of the loop.

        An `urgent` one goes ahead of those that wait. Use that where lateness would make an overload worse, as for the
        renewal of a lease.
        """
        return self.core.request(name, list(arguments), writes, deadline, monotonic(), urgent)

    def signal(self, name: bytes, *numbers: int) -> None:
        """Queues a command that has no reply, ahead of the requests that wait. With no connection, it is dropped."""
        self.core.signal(name, list(numbers))

    def write_signals(self) -> None:
        """Writes the queued signals now, and not at the end of the turn."""
        if self._stream:
            self._stream.write(self.core.signals())

    # As the core's driver

    def write_soon(self) -> None:
        self.loop.call_soon(self.can_write)

    def expire_at(self, deadline: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self.loop.call_later(max(deadline - monotonic(), _TIMER_SLACK_S), self._expire)

    def node_says(self, word: bytes) -> None:
        if stream := self._stream:
            stream.behind = word != b"ping"
            if word == b"cut-off" and len(self._dialer.address.nodes) > 1 and not self._scout:
                self._scout = spawn(self._leave_if_better(stream), "the search for a better node", self.loop)

    def is_quiet(self) -> bool:
        stream = self._stream
        return stream is None or stream.quiet

    # As the stream's owner

    def can_write(self) -> None:
        """Sends as many of the waiting requests as the window and the socket allow."""
        core, stream = self.core, self._stream
        while (pieces := core.outgoing(monotonic(), stream is None or stream.blocked)) and stream:
            stream.write(pieces)

    def heartbeat(self) -> None:
        self.core.heartbeat()

    def frames_received(self, frames: list[Any]) -> None:
        core = self.core
        answered = core.received(frames)
        if core.held:
            self.can_write()
        if answered:
            # The write is queued behind the callers that were just woken, so their next calls leave in their own turn.
            core.write_soon()

    def stream_lost(self, stream: Stream, cause: str) -> None:
        if stream is not self._stream:
            return
        self._stream, self._cause = None, cause
        if self._scout:
            self._scout.cancel()
        self.core.connection_lost(cause)
        for dependent in list(self.dependents):
            dependent.disconnected()

    async def _leave_if_better(self, stream: Stream) -> None:
        """Drops the connection if another node can reach the engine.

        It checks first because moving costs each watcher a snapshot, and gains nothing if the engine is down for all.
        """
        try:
            if await self._dialer.find_sound_node() and stream.behind:
                stream.abort("the node cannot reach its engine")
        finally:
            self._scout = None

    async def _dial(self) -> Stream:
        self._stream = await self._dialer.dial(self)
        self.core.connected = True
        return self._stream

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
                    stream = await self._dial()
                    self._denied = False
                except (Unavailable, Overloaded) as error:
                    self._cause, self._denied = str(error), False
                except Denied as error:
                    self._cause, self._denied = str(error), True
                    self.core.fail_all(Denied, self._cause)
            log.info("reconnected to %s", self._dialer.address)
            self.can_write()

    def _expire(self) -> None:
        cause = "the node did not answer in time" if self._stream else f"there is no connection ({self._cause})"
        self.core.expire(monotonic(), cause)
        self.can_write()
