"""Counts that are added up in the process, and written to a map in batches, each increment once."""

import asyncio
import logging
import threading
from itertools import islice
from time import monotonic
from typing import Any

from seawall.client.codec import codec_for, to_bytes
from seawall.client.invalidations import NearCaches
from seawall.client.maps import checked_map_name
from seawall.client.session import Session
from seawall.errors import Closed, Error, Invalid, OutcomeUnknown, Overloaded, Unavailable
from seawall.wire.limits import MAX_KEY, MAX_TIMEOUT
from seawall.wire.names import prefix_of, shown
from seawall.wire.quantities import Duration

log = logging.getLogger("seawall.client")

FLUSH_EVERY = 1.0
MAX_KEYS = 1_000_000
AT_ONCE = 2000
_INT64 = range(-(2**63), 2**63)


class Counter:
    """Made by `fabric.counter`. The counts are the integers of the map that has its name."""

    def __init__(self, session: Session, caches: NearCaches, name: str) -> None:
        self.name = name
        self._session, self._caches, self._name = session, caches, checked_map_name(name)
        self._prefix = prefix_of(self._name)
        self._lock = threading.Lock()
        self._pending: dict[str, int] = {}
        self._sent: dict[str, tuple[int, asyncio.Future[Any]]] = {}
        self._idle, self._closed = True, False
        self._writer: asyncio.Task[None] | None = None
        self._wanted = asyncio.Event()
        self._flushes: list[asyncio.Future[Error | None]] = []
        self._unknown: OutcomeUnknown | None = None  # until a flush has said so
        self._failing, self._batches = False, 0

    def add(self, key: str | int, amount: int = 1) -> None:
        """It does not wait, and may be called from any thread."""
        text = key if type(key) is str else self._text(key)
        if type(amount) is not int:
            raise Invalid(f"amount must be a whole number, not {amount!r}")
        with self._lock:
            if (total := self._pending.get(text)) is None or self._closed:
                total = self._admit(text)
            if not -(2**63) <= (total := total + amount) < 2**63:
                raise Invalid(f"the count of {shown(text)} would not fit in 64 bits")
            self._pending[text] = total

    async def get(self, key: str | int, *, timeout: Duration | None = None) -> int:
        """What is stored, and what this process has yet to write. It lacks what others have yet to write."""
        text, deadline = self._text(key), self._session.deadline(timeout)
        for _ in range(2):  # a read that overlaps a write of this key may or may not see it
            if sent := self._sent.get(text):
                await asyncio.wait([sent[1]], timeout=deadline - monotonic())
            own, batches = self._pending.get(text, 0), self._batches
            (raw,) = await self._session.request(b"SW.GET", (self._key(text),), False, deadline).answer
            if not own or batches == self._batches:
                break
        stored: int = 0 if raw is None else codec_for(int).decode(raw, text)
        return stored + own

    async def flush(self, *, timeout: Duration | None = None) -> None:
        """Returns once all that was added before it is stored. What it could not write stays, to be tried again."""
        deadline, error = self._session.deadline(timeout), None
        if not self._idle:
            self._flushes.append(flushed := self._session.loop.create_future())
            self._wanted.set()
            await asyncio.wait([flushed], timeout=deadline - monotonic())
            if flushed.cancel():
                self._flushes = [each for each in self._flushes if each is not flushed]
                raise Unavailable(f"the counter {shown(self.name)} was not flushed in time")
            error = flushed.result()
        error, self._unknown = self._unknown or error, None
        if error:
            raise error

    def disconnected(self) -> None:
        pass

    async def close(self) -> None:
        with self._lock:
            self._closed = True
        try:
            await self.flush()
        except Error as error:
            if not (self._pending or self._sent):
                raise
            total = sum(self._pending.values()) + sum(amount for amount, _ in self._sent.values())
            what = f"{total:,} in counts, on {len(self._pending.keys() | self._sent.keys()):,} keys,"
            raise OutcomeUnknown(f"{what} of the counter {shown(self.name)} may not be stored: {error}") from None
        finally:
            if self._writer:
                self._writer.cancel()

    def _text(self, key: str | int) -> str:
        if type(key) is bool or not isinstance(key, str | int):
            raise Invalid(f"a counter's key is text or a whole number, not {type(key).__name__}")
        return str.__str__(key) if isinstance(key, str) else f"{key:d}"

    def _key(self, text: str) -> bytes:
        return self._prefix + to_bytes(text, "a key", MAX_KEY - len(self._prefix))

    def _admit(self, text: str) -> int:
        """Under the lock, for a key that has nothing pending."""
        self._key(text)
        if self._closed or self._session.closed:
            raise Closed("the fabric is closed")
        if len(self._pending) >= MAX_KEYS:
            raise Overloaded(f"the counter {shown(self.name)} has {MAX_KEYS:,} keys to write: nothing was added", 1)
        if self._idle:
            self._idle = False
            self._session.dependents.add(self)
            self._session.loop.call_soon_threadsafe(self._start)
        return 0

    def _start(self) -> None:
        self._writer = self._session.loop.create_task(self._keep_writing())

    async def _keep_writing(self) -> None:
        while not self._idle:
            timer = self._session.loop.call_later(FLUSH_EVERY, self._wanted.set)
            await self._wanted.wait()
            timer.cancel()
            self._wanted.clear()
            flushes, self._flushes = self._flushes, []
            error = await self._write_all()
            if error and not self._failing:
                log.warning("the counter %s could not write all of its counts: %s", shown(self.name), error)
            self._failing = bool(error)
            for flushed in flushes:
                if not flushed.done():
                    flushed.set_result(error)
            with self._lock:
                if not (self._pending or self._flushes):
                    self._idle = True
                    if not self._unknown:
                        self._session.dependents.discard(self)
                    return

    async def _write_all(self) -> Error | None:
        keys, error = iter(list(self._pending)), None
        while some := list(islice(keys, AT_ONCE)):
            error = await self._write(some) or error
        return error

    async def _write(self, keys: list[str]) -> Error | None:
        """An increment is sent again for as long as the node remembers whether it was applied."""
        deadline, failure = monotonic() + MAX_TIMEOUT, None
        self._batches += 1
        try:
            with self._lock:
                for key in keys:
                    request = self._session.request(b"SW.INCR", (self._key(key), self._pending[key]), True, deadline)
                    self._sent[key] = self._pending.pop(key), request.answer
        except Error as error:
            failure = error
        results = await asyncio.gather(*(answer for _, answer in self._sent.values()), return_exceptions=True)
        sent, self._sent = self._sent, {}
        self._caches.wrote(self._name, map(self._key, sent))
        for (key, (amount, _)), result in zip(sent.items(), results, strict=True):
            if isinstance(result, OutcomeUnknown):
                failure = self._unknown = OutcomeUnknown(f"{amount:,} for {shown(key)}, and maybe more: {result}")
            elif isinstance(result, Error):
                failure = Invalid(f"the count of {shown(key)}: {result}") if isinstance(result, Invalid) else result
                with self._lock:
                    self._pending[key] = self._pending.get(key, 0) + amount
        return failure
