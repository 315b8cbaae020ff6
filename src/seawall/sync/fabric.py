"""The fabric, maps and topics without `await`. Each method runs the asyncio client's on the fabric's thread."""

import builtins
import ssl
from collections.abc import Callable, Iterable, Iterator, Mapping
from time import monotonic
from typing import Any, Generic, Self, TypeVar, overload

from seawall.base.quantities import Duration
from seawall.client import fabric, maps, topics
from seawall.client.memoize.cached import TIMEOUT_S, Functions
from seawall.client.near_cache.stale_reads import NearMap, ReadFrom
from seawall.client.primitives.leases import LEASE_S
from seawall.events import (
    Deleted,
    DurableInfo,
    Loss,
    Message,
    Policy,
    Put,
    ReceiverInfo,
    Reset,
    Synced,
    Traffic,
    Transport,
    Undecodable,
)
from seawall.sync import cached
from seawall.sync.cached import Decorator
from seawall.sync.feed import Feed, Mirror
from seawall.sync.primitives import Counter, Limiter, Ticks
from seawall.sync.runner import Runner

T = TypeVar("T")
D = TypeVar("D")

_ITEMS_AT_ONCE = 1000


def connect(
    url: str | None = None,
    *,
    token: str | None = None,
    tls: ssl.SSLContext | None = None,
    timeout: Duration = 10,
    dead_after: Duration = 10,
) -> "Fabric":
    """Connects at once, and returns a fabric. Close it, or use it in `with`.

    `url` defaults to `SEAWALL_URL` and then to the local node, and `token` to `SEAWALL_TOKEN`. `timeout` applies to
    each call that is not given its own. A connection that is silent for `dead_after` is dropped by both ends, and
    reopened. Durations are seconds or `timedelta`s.
    """
    return Fabric(Runner(lambda: fabric.connect(url, token=token, tls=tls, timeout=timeout, dead_after=dead_after)))


class Fabric:
    """A connection to a fabric, which any number of threads can share. A forked child opens its own."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._functions = runner, Functions()

    @property
    def connected(self) -> bool:
        """Whether there is a connection to a node right now."""
        return self._runner.worker.fabric.connected

    @overload
    def map(
        self,
        name: str | None = None,
        *,
        type: builtins.type[T],
        near_cache: int = 0,
        max_stale: Duration = 1.0,
        read_from: ReadFrom = "primary",
    ) -> "Map[T]": ...
    @overload
    def map(
        self,
        name: str | None = None,
        *,
        type: Any = Any,
        near_cache: int = 0,
        max_stale: Duration = 1.0,
        read_from: ReadFrom = "primary",
    ) -> "Map[Any]": ...

    def map(
        self,
        name: str | None = None,
        *,
        type: Any = Any,
        near_cache: int = 0,
        max_stale: Duration = 1.0,
        read_from: ReadFrom = "primary",
    ) -> "Map[Any]":
        """Returns the map of this name, whose values are of `type`.

        With no name, it is the default map: the Redis keys that have no colon. `near_cache` is how many entries to
        cache in this process. With that, or with `read_from="replica"`, a read may be up to `max_stale` out of date.
        """
        options = {"type": type, "near_cache": near_cache, "max_stale": max_stale, "read_from": read_from}
        return Map(self._runner, name, options)

    @overload
    def topic(self, name: str, *, type: builtins.type[T]) -> "Topic[T]": ...
    @overload
    def topic(self, name: str, *, type: Any = Any) -> "Topic[Any]": ...

    def topic(self, name: str, *, type: Any = Any) -> "Topic[Any]":
        """Returns the topic of this name, whose messages are of `type`."""
        self._runner.worker.fabric.topic(name, type=type)
        return Topic(self._runner, name, type)

    def limiter(self, name: str, rate: str, *, burst: int | None = None) -> Limiter:
        """Returns a rate limit for each caller, such as `100/min`, that all processes share.

        `burst` is how many calls may come at once. It defaults to the rate's count.
        """
        return Limiter(self._runner, name, rate, burst)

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
        return lambda function: cached.wrap(define(function), self._runner)

    def counter(self, name: str) -> Counter:
        """Returns a counter that adds up in this process, and writes to the map of this name each second."""
        return Counter(self._runner, name)

    def every(self, name: str, period: Duration, *, lease: Duration = LEASE_S) -> Ticks:
        """Returns a periodic job's ticks, to loop over. Each tick goes to one of the processes that ask.

        If that process dies, another gets the tick once its `lease` has run out. See docs/scheduling.md.
        """
        return Ticks(self._runner, name, period, lease)

    def traffic(self, *, timeout: Duration | None = None) -> Traffic:
        """Reports the hot keys, topics and limiters, the biggest values, and the load on each partition."""
        worker = self._runner.worker
        return worker.call(lambda: worker.fabric.traffic(timeout=timeout))

    def receivers(self, *, timeout: Duration | None = None) -> list[ReceiverInfo]:
        """Lists every receiver of every node, with its state, lag and counts."""
        worker = self._runner.worker
        return worker.call(lambda: worker.fabric.receivers(timeout=timeout))

    def durables(self, *, timeout: Duration | None = None) -> list[DurableInfo]:
        """Lists every durable receiver, connected or not."""
        worker = self._runner.worker
        return worker.call(lambda: worker.fabric.durables(timeout=timeout))

    def remove_durable(self, topic: str, id: str, *, timeout: Duration | None = None) -> bool:
        """Forgets a durable receiver's position, and ends its feed. Returns whether it existed."""
        worker = self._runner.worker
        return worker.call(lambda: worker.fabric.remove_durable(topic, id, timeout=timeout))

    def close(self) -> None:
        """Ends the feeds, flushes the counters, waits for the calls under way, and disconnects."""
        self._runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Map(Generic[T]):
    """A shared dictionary with text keys, from `Fabric.map`.

    `timeout` defaults to the fabric's. A write that raises `OutcomeUnknown` may have been applied. Iterables that it is
    given are read on the caller's thread, so they may block.
    """

    def __init__(self, runner: Runner, name: str | None, options: dict[str, Any]) -> None:
        self.name = name
        self._runner, self._options = runner, options
        self._open()

    @property
    def _inner(self) -> maps.Map[T]:
        if self._worker.inherited:
            self._open()
        return self._opened

    def _open(self) -> None:
        worker = self._runner.worker
        self._opened: maps.Map[T] = worker.fabric.map(self.name, **self._options)
        self._hit = self._opened.hit if isinstance(self._opened, NearMap) else None
        self._worker = worker

    @overload
    def get(self, key: str, *, timeout: Duration | None = None) -> T | None: ...
    @overload
    def get(self, key: str, default: D, *, timeout: Duration | None = None) -> T | D: ...

    def get(self, key: str, default: Any = None, *, timeout: Duration | None = None) -> Any:
        """Returns the key's value, or `default` if it is absent. A near cache hit is served on the caller's thread."""
        if self._hit and type(key) is str and (entry := self._hit(key, monotonic())):
            return entry.make() if entry.make else default
        return self._runner.worker.call(lambda: self._inner.get(key, default, timeout=timeout))

    def get_many(self, keys: Iterable[str], *, timeout: Duration | None = None) -> dict[str, T]:
        """Returns the values of these keys. Absent keys are left out."""
        keys = _read(keys)
        return self._runner.worker.call(lambda: self._inner.get_many(keys, timeout=timeout))

    def set(self, key: str, value: T, *, ttl: Duration | None = None, timeout: Duration | None = None) -> None:
        """Sets the key's value. It expires after `ttl`, or never if none is given."""
        self._runner.worker.call(lambda: self._inner.set(key, value, ttl=ttl, timeout=timeout))

    def set_many(
        self,
        entries: Mapping[str, T] | Iterable[tuple[str, T]],
        *,
        ttl: Duration | None = None,
        timeout: Duration | None = None,
    ) -> None:
        """Sets all of the entries, in order, or none."""
        entries = _read(entries)
        self._runner.worker.call(lambda: self._inner.set_many(entries, ttl=ttl, timeout=timeout))

    def delete(self, key: str, *, timeout: Duration | None = None) -> bool:
        """Deletes the key, and returns whether it existed."""
        return self._runner.worker.call(lambda: self._inner.delete(key, timeout=timeout))

    def incr(self, key: str, amount: int = 1, *, timeout: Duration | None = None) -> int:
        """Adds to a 64-bit integer, and returns the sum. An absent key counts as 0, and a present one keeps its TTL."""
        return self._runner.worker.call(lambda: self._inner.incr(key, amount, timeout=timeout))

    def update(
        self,
        key: str,
        fn: Callable[[Any], T],
        *,
        default: T | None = None,
        ttl: Duration | None = None,
        timeout: Duration | None = None,
    ) -> T:
        """Sets the key to `fn(its value, or default)`, and returns that. The key keeps its TTL unless `ttl` is given.

        `fn` runs on the caller's thread, and runs again if another client changes the key meanwhile.
        """
        return self._runner.worker.call_with_errands(
            lambda errand: self._inner.update(
                key, lambda old: errand(lambda: fn(old)), default=default, ttl=ttl, timeout=timeout
            )
        )

    def count(self, *, timeout: Duration | None = None) -> int:
        """Returns the number of entries."""
        return self._runner.worker.call(lambda: self._inner.count(timeout=timeout))

    def items(self, *, timeout: Duration | None = None) -> Iterator[tuple[str, T]]:
        """Gives every `(key, value)`, fetched a page at a time, in no set order.

        An entry that exists throughout the scan comes exactly once.
        """
        worker, pairs = self._runner.worker, aiter(self._inner.items(timeout=timeout))

        async def some() -> list[tuple[str, T]]:
            found: list[tuple[str, T]] = []
            while len(found) < _ITEMS_AT_ONCE and (pair := await anext(pairs, None)):
                found.append(pair)
            return found

        while found := worker.call(some):
            yield from found

    def watch(
        self,
        *,
        name: str | None = None,
        role: str | None = None,
        on_slow: Policy | None = None,
        max_lag: int | None = None,
        max_age: Duration | None = None,
        since: str | None = None,
        timeout: Duration | None = None,
    ) -> Feed[Reset | Put[T] | Deleted | Synced | Undecodable]:
        """Returns a feed of the map: `Reset`, a `Put` for each entry, `Synced`, and then each change.

        docs/receivers.md explains the options.
        """
        inner = self._inner.watch(
            name=name, role=role, on_slow=on_slow, max_lag=max_lag, max_age=max_age, since=since, timeout=timeout
        )
        return Feed(self._runner, inner)

    def mirror(self, *, name: str | None = None, role: str | None = None, timeout: Duration | None = None) -> Mirror[T]:
        """Returns a read-only local copy of the map that keeps itself up to date."""
        return Mirror(self._runner, self._inner.mirror(name=name, role=role, timeout=timeout))


class Topic(Generic[T]):
    """An ordered stream of messages, from `Fabric.topic`.

    `timeout` defaults to the fabric's. A publish that raises `OutcomeUnknown` may have been stored.
    """

    def __init__(self, runner: Runner, name: str, type: Any) -> None:
        self.name = name
        self._runner, self._type = runner, type

    @property
    def _inner(self) -> topics.Topic[T]:
        return self._runner.worker.fabric.topic(self.name, type=self._type)

    def publish(self, value: T, *, key: str | None = None, timeout: Duration | None = None) -> str:
        """Publishes a message, and returns its position once it is stored.

        A receiver that conflates gets only the newest message of each `key`.
        """
        return self._runner.worker.call(lambda: self._inner.publish(value, key=key, timeout=timeout))

    def publish_many(
        self,
        values: Iterable[T],
        *,
        key: str | Callable[[T], str | None] | None = None,
        timeout: Duration | None = None,
    ) -> str | None:
        """Publishes all of the values, in order, or none. Returns the last one's position, or `None` for no values.

        `key` is one key for all, or a function that gives each value's. It is called on the caller's thread.
        """
        values = _read(values)
        keys = iter(list(map(key, values))) if callable(key) else None
        chosen = (lambda _: next(keys)) if keys else key
        return self._runner.worker.call(lambda: self._inner.publish_many(values, key=chosen, timeout=timeout))

    def subscribe(
        self,
        *,
        name: str | None = None,
        role: str | None = None,
        on_slow: Policy | None = None,
        max_lag: int | None = None,
        max_age: Duration | None = None,
        since: str | None = None,
        durable: str | None = None,
        transport: Transport = "tcp",
        timeout: Duration | None = None,
    ) -> Feed[Message[T] | Loss | Undecodable]:
        """Returns a feed of the messages published from now on, or after the position `since`.

        docs/receivers.md explains the options, and docs/datagrams.md the transports `udp` and `multicast`.
        """
        inner = self._inner.subscribe(
            name=name,
            role=role,
            on_slow=on_slow,
            max_lag=max_lag,
            max_age=max_age,
            since=since,
            durable=durable,
            transport=transport,
            timeout=timeout,
        )
        return Feed(self._runner, inner)


def _read(items: Any) -> Any:
    """Reads an iterable on this thread. Text and dicts stay as they are, for the asyncio client to accept or refuse."""
    if isinstance(items, str | bytes | dict):
        return items
    return dict(items.items()) if isinstance(items, Mapping) else list(items)
