"""`connect`, and the fabric that it gives."""

import asyncio
import builtins
import ssl
from collections.abc import Generator
from typing import Any, Self, TypeVar, overload

import msgspec

from seawall.client import address
from seawall.client.codec import codec_for, to_bytes
from seawall.client.dialer import Dialer
from seawall.client.feed import Feed
from seawall.client.limiter import Limiter
from seawall.client.maps import Map
from seawall.client.session import Session, checked_timeout
from seawall.client.topics import Topic
from seawall.errors import Closed, Invalid
from seawall.events import DurableInfo, HotSpot, ReceiverInfo
from seawall.wire.quantities import Duration, seconds

T = TypeVar("T")

MAX_LIMITERS = 1000


def connect(
    url: str | None = None,
    *,
    token: str | None = None,
    tls: ssl.SSLContext | None = None,
    timeout: Duration = 10,
    dead_after: Duration = 10,
) -> "Fabric":
    """Use the result in `async with`, or await it.

    With no URL it reads `SEAWALL_URL`, and else uses the local default; with no token, `SEAWALL_TOKEN`. `timeout` is
    for each call that is not given its own. A link that is silent for `dead_after` is dropped by both ends, and
    reopened.
    """
    if not 0.1 <= (silence := seconds(dead_after, "dead_after")) <= 60:
        raise Invalid(f"dead_after must be from 0.1 to 60 seconds, not {silence:g}")
    return Fabric(address.parse(url, token, tls), checked_timeout(timeout), silence)


class Fabric:
    """One connection, for any number of tasks, maps, topics and feeds on one event loop."""

    def __init__(self, where: address.Address, timeout: float, silence: float) -> None:
        self._where, self._timeout, self._silence = where, timeout, silence
        self._opened: Session | None = None
        self._feeds: set[Feed[Any]] = set()
        self._limiters: dict[tuple[str, str, int | None], Limiter] = {}  # kept, since each remembers its callers

    @property
    def connected(self) -> bool:
        return bool(self._opened and self._opened.connected)

    @property
    def private(self) -> bool:
        """Whether it is a `memory://` fabric."""
        return not self._where.nodes

    def session(self) -> Session | None:
        """For `seawall.asgi`, which uses a fabric that may not be open yet."""
        return self._opened

    def disown(self) -> None:
        """In a forked child: gives up the parent's connection without a word to the node."""
        if self._opened:
            self._opened.disown()

    @overload
    def map(self, name: str | None = None, *, type: builtins.type[T]) -> Map[T]: ...
    @overload
    def map(self, name: str | None = None, *, type: Any = Any) -> Map[Any]: ...

    def map(self, name: str | None = None, *, type: Any = Any) -> Map[Any]:
        """With no name, the default map: the Redis keys that have no colon."""
        return Map(self._session, self._feeds, name, codec_for(type))

    @overload
    def topic(self, name: str, *, type: builtins.type[T]) -> Topic[T]: ...
    @overload
    def topic(self, name: str, *, type: Any = Any) -> Topic[Any]: ...

    def topic(self, name: str, *, type: Any = Any) -> Topic[Any]:
        return Topic(self._session, self._feeds, name, codec_for(type))

    def limiter(self, name: str, rate: str, *, burst: int | None = None) -> Limiter:
        """A limit for each caller, such as `100/min`, that all processes share. `burst` defaults to its count."""
        if (key := (name, rate, burst)) not in self._limiters:
            if len(self._limiters) >= MAX_LIMITERS:
                del self._limiters[next(iter(self._limiters))]
            self._limiters[key] = Limiter(self._session, name, rate, burst)
        return self._limiters[key]

    async def hot_spots(self, *, timeout: Duration | None = None) -> list[HotSpot]:
        """The keys, topics and limiters that take 5% or more of some node's requests, the busiest first."""
        return msgspec.json.decode(await self._session.call(b"SW.HOT", (), False, timeout), type=list[HotSpot])

    async def receivers(self, *, timeout: Duration | None = None) -> list[ReceiverInfo]:
        """Every receiver of every node, with its state, lag and counts."""
        found: list[ReceiverInfo] = []
        while True:
            page = await self._session.call(
                b"SW.RECEIVERS", (found[-1].node, found[-1].id) if found else ("", 0), False, timeout
            )
            if not (more := msgspec.json.decode(page, type=list[ReceiverInfo])):
                return found
            found += more

    async def durables(self, *, timeout: Duration | None = None) -> list[DurableInfo]:
        """Every durable receiver, connected or not."""
        return msgspec.json.decode(await self._session.call(b"SW.DURABLES", (), False, timeout), type=list[DurableInfo])

    async def remove_durable(self, topic: str, id: str, *, timeout: Duration | None = None) -> bool:
        """Forgets a durable receiver's position, and ends its feed. Returns whether it was there."""
        arguments = to_bytes(topic, "a topic's name"), to_bytes(id, "id")
        return bool(await self._session.call(b"SW.FORGET", arguments, True, timeout))

    async def close(self) -> None:
        """Ends the feeds, and lets the calls under way finish."""
        if self._opened and not self._opened.closed:
            try:
                await asyncio.gather(*[feed.close() for feed in self._feeds])
            finally:
                await self._opened.close()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        if self._opened is None:
            session = Session(Dialer(self._where, self._silence, self._timeout), self._timeout)
            try:
                await session.open()
            except BaseException:
                await session.close()
                raise
            self._opened = session
        if self._opened.closed:
            raise Closed("the fabric is closed: connect again")
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    @property
    def _session(self) -> Session:
        if self._opened is None:
            raise Invalid("the fabric is not connected: use connect() in `async with`, or await it")
        return self._opened
