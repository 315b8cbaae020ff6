"""`connect`, and the `Fabric` that it returns: the entry point of the asyncio client."""

import asyncio
import builtins
import ssl
from collections.abc import Generator, Iterable
from typing import Any, Self, TypeVar, overload
from weakref import WeakValueDictionary

import msgspec

from seawall.base.quantities import Duration, seconds_between
from seawall.client.codec import codec_for, to_bytes
from seawall.client.connection import address
from seawall.client.connection.core import checked_timeout
from seawall.client.connection.dialer import Dialer
from seawall.client.connection.session import Session
from seawall.client.feeds.reader import OpenFeeds
from seawall.client.maps import Map, Shared
from seawall.client.memoize import cached
from seawall.client.memoize.cached import TIMEOUT_S, Decorator
from seawall.client.near_cache.invalidations import NearCaches
from seawall.client.near_cache.stale_reads import NearMap, ReadFrom, ReplicaMap, checked_staleness
from seawall.client.primitives.counter import Counter
from seawall.client.primitives.every import Job, Ticks
from seawall.client.primitives.leases import LEASE_S
from seawall.client.primitives.limiter import Limiter
from seawall.client.topics import Topic
from seawall.errors import Closed, Invalid
from seawall.events import DurableInfo, ReceiverInfo, Traffic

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
    """Returns a fabric that connects when it is awaited, or used in `async with`.

    `url` defaults to `SEAWALL_URL` and then to the local node, and `token` to `SEAWALL_TOKEN`. `timeout` applies to
    each call that is not given its own. A connection that is silent for `dead_after` is dropped by both ends, and
    reopened. Durations are seconds or `timedelta`s.
    """
    silence = seconds_between(dead_after, "dead_after", 0.1, 60)
    return Fabric(address.parse(url, token, tls), checked_timeout(timeout), silence)


class Fabric:
    """A connection to a fabric, which any number of tasks, maps, topics and feeds on one event loop can share.

    It reconnects by itself, and sends unanswered calls again. A write is applied at most once.
    """

    def __init__(self, where: address.Address, timeout: float, silence: float) -> None:
        self._where, self._timeout, self._silence = where, timeout, silence
        self._opened: Session | None = None
        self._feeds = OpenFeeds()
        self._limiters: dict[tuple[str, str, int | None], Limiter] = {}  # kept, since each remembers its callers
        self._caches, self._functions = NearCaches(), cached.Functions()
        self._counters: WeakValueDictionary[str, Counter] = WeakValueDictionary()

    @property
    def connected(self) -> bool:
        """Whether there is a connection to a node right now."""
        return bool(self._opened and self._opened.connected)

    @property
    def private(self) -> bool:
        """Whether it is a `memory://` fabric."""
        return not self._where.nodes

    def session(self) -> Session | None:
        """For `seawall.asgi` and `seawall.sync`. It is `None` until the fabric is open."""
        return self._opened

    def disown(self) -> None:
        """Lets go of the parent's connection in a forked child, without sending anything on it."""
        if self._opened:
            self._opened.disown()

    @overload
    def map(
        self,
        name: str | None = None,
        *,
        type: builtins.type[T],
        near_cache: int = 0,
        max_stale: Duration = 1.0,
        read_from: ReadFrom = "primary",
    ) -> Map[T]: ...
    @overload
    def map(
        self,
        name: str | None = None,
        *,
        type: Any = Any,
        near_cache: int = 0,
        max_stale: Duration = 1.0,
        read_from: ReadFrom = "primary",
    ) -> Map[Any]: ...

    def map(
        self,
        name: str | None = None,
        *,
        type: Any = Any,
        near_cache: int = 0,
        max_stale: Duration = 1.0,
        read_from: ReadFrom = "primary",
    ) -> Map[Any]:
        """Returns the map of this name, whose values are of `type`.

        With no name, it is the default map: the Redis keys that have no colon. `near_cache` is how many entries to
        cache in this process. With that, or with `read_from="replica"`, a read may be up to `max_stale` out of date.
        """
        codec, shared = codec_for(type), Shared(self._session, self._feeds, self._caches)
        stale_s = checked_staleness(near_cache, max_stale, read_from)
        if near_cache:
            return NearMap(shared, name, codec, near_cache, stale_s, read_from)
        return ReplicaMap(shared, name, codec, stale_s) if read_from == "replica" else Map(shared, name, codec)

    @overload
    def topic(self, name: str, *, type: builtins.type[T]) -> Topic[T]: ...
    @overload
    def topic(self, name: str, *, type: Any = Any) -> Topic[Any]: ...

    def topic(self, name: str, *, type: Any = Any) -> Topic[Any]:
        """Returns the topic of this name, whose messages are of `type`."""
        return Topic(self._session, self._feeds, name, codec_for(type))

    def limiter(self, name: str, rate: str, *, burst: int | None = None) -> Limiter:
        """Returns a rate limit for each caller, such as `100/min`, that all processes share.

        `burst` is how many calls may come at once. It defaults to the rate's count.
        """
        if (key := (name, rate, burst)) not in self._limiters:
            if len(self._limiters) >= MAX_LIMITERS:
                del self._limiters[next(iter(self._limiters))]
            self._limiters[key] = Limiter(self._session, name, rate, burst)
        return self._limiters[key]

    def cached(
        self,
        ttl: Duration,
        *,
        stale: Duration | None = None,
        background: bool = False,
        name: str | None = None,
        ignore: Iterable[str] = (),
        type: Any = None,
        lease: Duration = LEASE_S,
        timeout: Duration = TIMEOUT_S,
    ) -> Decorator:
        """Returns a decorator: each result is computed once across all processes, and kept for `ttl`.

        For `stale` after that, one caller computes the result again while the others get the old one. The function runs
        only inside a call to it, unless `background` is set: a detached task or thread then refreshes, and no caller
        waits. The fabric need not be open until the first call. See docs/caching.md.
        """
        define = self._functions.define(ttl, stale, background, name, ignore, type, lease, timeout)
        return lambda function: cached.wrap(define(function), lambda: self._session)

    def counter(self, name: str) -> Counter:
        """Returns a counter that adds up in this process, and writes to the map of this name each second."""
        return self._counters.get(name) or self._counters.setdefault(name, Counter(self._session, self._caches, name))

    def every(self, name: str, period: Duration, *, lease: Duration = LEASE_S) -> Ticks:
        """Returns a periodic job's ticks, to loop over. Each tick goes to one of the processes that ask.

        If that process dies, another gets the tick once its `lease` has run out. See docs/scheduling.md.
        """
        return Ticks(Job(self._session, name, period, lease))

    async def traffic(self, *, timeout: Duration | None = None) -> Traffic:
        """Reports the hot keys, topics and limiters, the biggest values, and the load on each partition."""
        return msgspec.json.decode(await self._session.call(b"SW.TRAFFIC", (), False, timeout), type=Traffic)

    async def receivers(self, *, timeout: Duration | None = None) -> list[ReceiverInfo]:
        """Lists every receiver of every node, with its state, lag and counts."""
        found: list[ReceiverInfo] = []
        while True:
            page = await self._session.call(
                b"SW.RECEIVERS", (found[-1].node, found[-1].id) if found else ("", 0), False, timeout
            )
            if not (more := msgspec.json.decode(page, type=list[ReceiverInfo])):
                return found
            found += more

    async def durables(self, *, timeout: Duration | None = None) -> list[DurableInfo]:
        """Lists every durable receiver, connected or not."""
        return msgspec.json.decode(await self._session.call(b"SW.DURABLES", (), False, timeout), type=list[DurableInfo])

    async def remove_durable(self, topic: str, id: str, *, timeout: Duration | None = None) -> bool:
        """Forgets a durable receiver's position, and ends its feed. Returns whether it existed."""
        arguments = to_bytes(topic, "a topic's name"), to_bytes(id, "id")
        return bool(await self._session.call(b"SW.FORGET", arguments, True, timeout))

    async def close(self) -> None:
        """Ends the feeds, flushes the counters, waits for the calls under way, and disconnects."""
        if (session := self._opened) and not session.closed:
            session.closer = session.closer or asyncio.current_task()
            try:
                counters = filter(None, [each() for each in self._counters.valuerefs()])  # threads may be adding
                closing = [each.close() for each in {*session.dependents, *counters}]
                closing += [feed.close() for feed in self._feeds.all]
                outcomes = await asyncio.gather(*closing, return_exceptions=True)
            finally:
                await session.close()
            for failure in filter(None, outcomes):
                raise failure

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        return await self.open(persist=False)

    async def open(self, persist: bool) -> Self:
        """Connects. With `persist`, an unreachable node is no error, and it keeps trying: a forked child needs that."""
        if self._opened is None:
            session = Session(Dialer(self._where, self._silence, self._timeout), self._timeout)
            try:
                await session.open(persist)
                self._opened = self._opened or session  # another task may have opened it meanwhile
            finally:
                if self._opened is not session:
                    await session.close()
        if self._opened.closed:
            raise Closed("the fabric is closed: connect again")
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    @property
    def _session(self) -> Session:
        if self._opened is None:
            raise Invalid(
                "the fabric is not connected: use connect() in `async with`, or await it, "
                "before you ask for a map, a topic or a limiter; in a web application, do that in its lifespan"
            )
        return self._opened
