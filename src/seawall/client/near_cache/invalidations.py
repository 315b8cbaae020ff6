"""Keeps a fabric's near caches fresh, by long-polling the node for changes and by noting this client's own writes."""

import asyncio
import logging
import math
from collections.abc import Iterable
from time import monotonic
from weakref import WeakValueDictionary

from seawall.base import backoff
from seawall.base.futures import resolve
from seawall.base.names import prefix_of, shown
from seawall.base.tasks import spawn
from seawall.client.codec import to_text
from seawall.client.connection.session import Session
from seawall.client.near_cache.cache import NearCache
from seawall.errors import Closed, Error

log = logging.getLogger("seawall.client")

IDLE_SECONDS = 10.0
LONGEST_WAIT_S = 5.0


class Follower:
    """Polls for one near cache's changes, from its first miss until it has been unused for `IDLE_SECONDS`."""

    def __init__(self, caches: "NearCaches", name: bytes, cache: NearCache) -> None:
        self.cache = cache
        self._caches, self._name = caches, name
        self._task: asyncio.Task[None] | None = None
        self._tried: asyncio.Future[None] | None = None

    async def start(self, session: Session, timeout_s: float) -> None:
        """Starts polling if need be. Waits up to `timeout_s` for the first answer, so the first read can be cached."""
        if not (self._task or session.closed):
            self._tried = session.loop.create_future()
            self._task = spawn(self._follow(session, self._tried), f"the near cache of {shown(self._name)}")
            self._caches.active.setdefault(self._name, set()).add(self)
            session.dependents.add(self)
        if self._tried and not self._tried.done():
            await asyncio.wait([self._tried], timeout=timeout_s)

    def disconnected(self) -> None:
        self.cache.suspend()

    async def close(self) -> None:
        self.cache.clear()
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _follow(self, session: Session, tried: asyncio.Future[None]) -> None:
        failures, used_at = 0, monotonic()
        try:
            while monotonic() - used_at < IDLE_SECONDS + self.cache.max_stale:
                try:
                    await self._ask(session)
                    failures = 0
                except Closed:
                    return
                except Error as error:
                    if not failures:
                        log.warning("the near cache of %s is bypassed for now: %s", shown(self._name), error)
                    failures += 1
                resolve(tried, None)
                if failures:
                    await asyncio.sleep(backoff.delay(failures))
                if self.cache.used:
                    self.cache.used, used_at = False, monotonic()
        finally:
            self.cache.clear()
            self._task = None
            tried.cancel()
            session.dependents.discard(self)
            self._caches.active[self._name].discard(self)
            if not self._caches.active[self._name]:
                del self._caches.active[self._name]

    async def _ask(self, session: Session) -> None:
        cache = self.cache
        arguments = self._name, cache.epoch, cache.version, int(1000 * min(cache.max_stale / 4, LONGEST_WAIT_S))
        request = session.request(b"SW.CHANGES", arguments, False, math.inf, urgent=True)
        epoch, version, flat, microseconds = await request.answer
        changes = None if flat is None else zip(map(to_text, flat[::2]), flat[1::2], strict=True)
        # The node counts from when the request reached it, which was no sooner than it was made.
        cache.heard(epoch, version, changes, request.since + microseconds / 1e6)


class NearCaches:
    """All of one fabric's near caches."""

    def __init__(self) -> None:
        self.active: dict[bytes, set[Follower]] = {}
        """The followers that are polling, by map name. Every other cache is empty."""
        self._known: WeakValueDictionary[object, Follower] = WeakValueDictionary()

    def follower(self, name: bytes, room: int, max_stale: float, *rest: object) -> Follower:
        """The follower for these arguments. Maps that are opened with equal ones share it, and so its cache."""
        key = name, room, max_stale, rest
        return self._known.get(key) or self._known.setdefault(key, Follower(self, name, NearCache(room, max_stale)))

    def wrote(self, name: bytes, keys: Iterable[bytes]) -> None:
        """Drops these Redis keys from every near cache of the map."""
        if followers := self.active.get(name):
            skip = len(prefix_of(name))
            for key in keys:
                for follower in followers:
                    follower.cache.wrote(to_text(key[skip:]))
