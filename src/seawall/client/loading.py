"""Gets a cached function's result: from the fabric, or by one computation across all processes.

A process has one flight for each key at a time, which reads the key, and then either takes its lease and computes or
waits for whoever has. An entry is `STALE COST VALUE`: it is fresh while its TTL is above STALE, and took COST to
compute, both in milliseconds.

Two applications may each have a `main.get_user`. So unless a function was given its name, its entries begin with a tag
for its code. One that finds another's entry keeps its own aside, tagged with that entry's version. Both thus keep their
hits, as do old and new code during a deployment, and an invalidation by either reaches both.
"""

import asyncio
import contextlib
import logging
import math
import random
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import NamedTuple

from seawall.client import leases
from seawall.client.fallback import Fallback
from seawall.client.futures import optional
from seawall.client.leases import Lease
from seawall.client.session import Session
from seawall.errors import Closed, Denied, Error, Unavailable

log = logging.getLogger("seawall.client")

JITTER = 0.1
EARLIEST = 0.2
"""Shares of the TTL: by which it may be shortened, and by which a refresh may come early."""
MAX_REFRESHES = 1000
REFRESH_PAUSE = 1.0
SHORT_PATIENCE = 0.25
WELL_AFTER = 1.0
"""An answer this long after the last failure ends an outage. Sooner, it may be from another shard."""

Compute = Callable[[], Awaitable[bytes]]

_ABSENT = b"", 0, 0
_random = random.SystemRandom()  # a seeded or forked generator would give a whole fleet the same jitter


class Terms(NamedTuple):
    name: str
    tag: bytes
    """What its entries begin with."""
    ttl: float
    stale: float
    lease: float
    patience: float
    can_stop: bool
    """Whether cancelling a computation ends it. One on a thread goes on, and so must its lease."""
    refreshes: bool
    """Whether it may be computed in the background."""


class Result(NamedTuple):
    raw: bytes
    as_of: float
    """It will do for the calls that began before this. A later one may have followed an invalidation."""


class _Place(NamedTuple):
    key: bytes
    tag: bytes


class _Stored(NamedTuple):
    raw: bytes
    fresh_for: float
    cost: float


class _Flight:
    __slots__ = ("callers", "computing", "key", "task", "void")

    task: asyncio.Task[Result]

    def __init__(self, key: bytes) -> None:
        self.key = key
        self.callers = 0
        self.computing = False
        self.void = False
        """Whether this process has invalidated its key since it began."""


class Loading:
    """One function's, on one session."""

    def __init__(self, session: Session, terms: Terms, fits: Callable[[bytes], bool]) -> None:
        """`fits` says whether a stored value is of the function's type."""
        self.session = session
        self._terms, self._fits = terms, fits
        self._flights: dict[bytes, _Flight] = {}
        self._refreshes: dict[tuple[_Place, int], asyncio.Task[None]] = {}
        self._leases: set[Lease] = set()
        self._fallback = Fallback()
        self._warned_at = self._failed_at = -math.inf

    async def get(self, key: bytes, compute: Compute, refresh: Compute, tied: bool = False) -> bytes:
        """A computation ends when no caller waits for it; or, if it is `tied` to this caller, when that leaves."""
        began = monotonic()
        while True:
            flight = self._flights.get(key)
            if leads := not flight or flight.task.done():
                flight = self._take_off(key, compute, refresh)
            assert flight
            flight.callers += 1
            try:
                await asyncio.wait([flight.task])
            finally:
                flight.callers -= 1
                unwanted = not flight.callers and (self._terms.can_stop or not flight.computing)
                if unwanted or (leads and tied):
                    flight.task.cancel()
                    self._land(flight)
            if flight.task.cancelled() and not leads:
                continue
            if began <= (result := flight.task.result()).as_of:
                return result.raw

    async def invalidate(self, key: bytes) -> bool:
        self._fallback.drop(key)
        if flight := self._flights.pop(key, None):
            flight.void = True
        return bool(await self.session.call(b"SW.REVOKE", (key,), True, None))

    def disconnected(self) -> None:
        """A computation goes on, and may yet be stored."""

    async def close(self) -> None:
        """Others need not wait for a result that could not be stored."""
        for lease in list(self._leases):
            lease.abandon()
        for task in self._refreshes.values():
            task.cancel()

    def _take_off(self, key: bytes, compute: Compute, refresh: Compute) -> _Flight:
        flight = self._flights[key] = _Flight(key)
        flight.task = self.session.loop.create_task(self._fly(flight, compute, refresh))
        optional(flight.task).add_done_callback(lambda _: self._land(flight))
        return flight

    def _land(self, flight: _Flight) -> None:
        if self._flights.get(flight.key) is flight:
            del self._flights[flight.key]

    async def _fly(self, flight: _Flight, compute: Compute, refresh: Compute) -> Result:
        key = flight.key
        try:
            found = await self._find(key, refresh)
        except (Closed, Denied):
            raise
        except Error as error:
            self._failed(error)
            if (raw := self._fallback.get(key, monotonic())) is None:
                flight.computing = True
                self._keep_here(flight, raw := await compute())
            return Result(raw, monotonic())
        self._fallback.drop(key)
        if monotonic() - self._failed_at > WELL_AFTER:
            self._fallback.clear()
        if isinstance(found, Result):
            return found
        flight.computing = True
        return await self._compute(*found, compute, flight)

    async def _find(self, key: bytes, refresh: Compute) -> Result | tuple[_Place, Lease]:
        session, terms = self.session, self._terms
        if not session.connected:
            session.check_usable()
            raise Unavailable("there is no connection")
        patience = min(terms.patience, SHORT_PATIENCE) if self._fallback.get(key, monotonic()) else terms.patience
        while True:
            asked_at, place = monotonic(), _Place(key, terms.tag)
            raw, version, ttl = await session.call(b"SW.ENTRY", (key,), False, patience) or _ABSENT
            if raw and not raw.startswith(terms.tag):
                place = _Place(key + terms.tag.rstrip(), b"#%d " % version)
                raw, version, ttl = await session.call(b"SW.ENTRY", (place.key,), False, patience) or _ABSENT
            if raw.startswith(place.tag) and (stored := self._read(raw.removeprefix(place.tag), ttl)):
                early = min(stored.cost * _random.expovariate(1), EARLIEST * terms.ttl)
                if stored.fresh_for <= early and terms.refreshes:
                    self._refresh_soon(place, version, refresh)
                return Result(stored.raw, asked_at)
            lease, holder = await leases.acquire(session, place.key, version, terms.lease, patience)
            if lease:
                return place, lease
            await leases.wait(session, place.key, holder, terms.patience)

    def _read(self, entry: bytes, ttl: int) -> _Stored | None:
        """What other code stored, under other terms or with another type, is a miss if it will not do."""
        with contextlib.suppress(ValueError):
            stale, cost, raw = entry.split(b" ", 2)
            fresh_for = (ttl - int(stale)) / 1000
            if fresh_for > -self._terms.stale and self._fits(raw):
                return _Stored(raw, fresh_for, int(cost) / 1000)
        return None

    async def _compute(self, place: _Place, lease: Lease, compute: Compute, flight: _Flight | None) -> Result:
        terms, began, stored = self._terms, monotonic(), None
        self._leases.add(lease)
        self.session.dependents.add(self)
        try:
            raw = await compute()
            ended = monotonic()
            entry = b"%b%d %d %b" % (place.tag, 1000 * terms.stale, 1000 * (ended - began), raw)
            try:
                stored = await lease.end(terms.patience, entry, self._jittered() + terms.stale)
            except Error as error:
                self._failed(error)
                self._keep_here(flight, raw)
            # An invalidation revokes the lease on the key itself, and not one that is aside.
            return Result(raw, ended if stored and flight and flight.key == place.key else began)
        finally:
            self._leases.discard(lease)
            self._leave_if_idle()
            if stored is None:
                lease.abandon()

    def _keep_here(self, flight: _Flight | None, raw: bytes) -> None:
        if flight and not flight.void:
            self._fallback.put(flight.key, raw, monotonic() + self._jittered())

    def _refresh_soon(self, place: _Place, version: int, refresh: Compute) -> None:
        if (place, version) not in self._refreshes and len(self._refreshes) < MAX_REFRESHES:
            self._refreshes[place, version] = self.session.loop.create_task(self._refresh(place, version, refresh))
            self.session.dependents.add(self)

    async def _refresh(self, place: _Place, version: int, refresh: Compute) -> None:
        """Unless it has replaced that version, it stays listed for a moment, so that not every call tries."""
        terms = self._terms
        try:
            try:
                lease, _ = await leases.acquire(self.session, place.key, version, terms.lease, terms.patience)
                if lease:
                    await self._compute(place, lease, refresh, None)
                    return
            except Exception as error:
                self._warn(error, "could not be refreshed, and serves what it had")
            await asyncio.sleep(REFRESH_PAUSE)
        finally:
            del self._refreshes[place, version]
            self._leave_if_idle()

    def _leave_if_idle(self) -> None:
        if not (self._leases or self._refreshes):
            self.session.dependents.discard(self)

    def _jittered(self) -> float:
        return self._terms.ttl * _random.uniform(1 - JITTER, 1)

    def _failed(self, error: Error) -> None:
        self._failed_at = monotonic()
        self._warn(error, "is cached in this process alone for now")

    def _warn(self, error: Exception, what: str) -> None:
        if monotonic() - self._warned_at > 10 and not self.session.closed:
            self._warned_at = monotonic()
            log.warning("%s %s: %r", self._terms.name, what, error)
