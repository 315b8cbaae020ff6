"""Counts that are added up in the process, and written to a map in batches, each increment once."""

import asyncio
import concurrent.futures
import contextlib
import logging
import threading
from time import monotonic
from typing import Any

from seawall.base.limits import MAX_KEY_BYTES, MAX_TIMEOUT_S
from seawall.base.names import prefix_of, shown
from seawall.base.quantities import Duration
from seawall.base.tasks import spawn_restarting
from seawall.base.throttled_log import ThrottledLog
from seawall.client.codec import codec_for, to_bytes
from seawall.client.connection.session import Session
from seawall.client.maps import checked_map_name
from seawall.client.near_cache.invalidations import NearCaches
from seawall.client.primitives import exiting
from seawall.errors import Closed, Error, Invalid, OutcomeUnknown, Overloaded, Unavailable

log = logging.getLogger("seawall.client")

FLUSH_EVERY_S = 1.0
MAX_KEYS = 1_000_000
AT_ONCE, MAX_UNANSWERED = 2000, 20_000
"""How many increments are sent in one batch, and how many may be unanswered."""
PAUSE_S = 0.25
"""The longest that one batch holds up the next, as when its shard is down."""

Answer = asyncio.Future[Any]


class Counter:
    """Counts that add up in this process, and are written each second to the map of the same name."""

    def __init__(self, session: Session, caches: NearCaches, name: str) -> None:
        self.name = name
        self._session, self._caches, self._name = session, caches, checked_map_name(name)
        self._prefix = prefix_of(self._name)
        self._lock = threading.Lock()
        self._pending: dict[str, int] = {}
        self._sent: dict[Answer, tuple[str, int]] = {}
        self._latest: dict[str, Answer] = {}
        self._idle, self._batches = True, 0
        self._writer: asyncio.Task[None] | None = None
        self._unknown: OutcomeUnknown | None = None  # until a flush has said so
        self._failures = ThrottledLog(log, 60)

    def add(self, key: str | int, amount: int = 1) -> None:
        """Adds to the key's count. It never waits, and may be called from any thread."""
        text = key if type(key) is str else self._text(key)
        if type(amount) is not int:
            raise Invalid(f"amount must be a whole number, not {amount!r}")
        with self._lock:
            if (total := self._pending.get(text)) is None or self._session.closer:
                total = self._admit(text)
            if not -(2**63) <= (total := total + amount) < 2**63:
                raise Invalid(f"the count of {shown(text)} would not fit in 64 bits")
            self._pending[text] = total

    async def get(self, key: str | int, *, timeout: Duration | None = None) -> int:
        """Returns the stored count plus what this process has yet to write. It lacks what others have yet to write."""
        text, deadline = self._text(key), self._session.deadline(timeout)
        for _ in range(2):  # a read that overlaps a batch may count it twice; batches are a second apart
            if sent := self._latest.get(text):
                await asyncio.wait([sent], timeout=deadline - monotonic())
            own, batches = self._pending.get(text, 0), self._batches
            (raw,) = await self._session.request(b"SW.GET", (self._key(text),), False, deadline).answer
            if not own or batches == self._batches:
                break
        stored: int = 0 if raw is None else codec_for(int).decode(raw, text)
        return stored + own

    async def flush(self, *, timeout: Duration | None = None) -> None:
        """Returns once everything added before the call is stored. Raises if no write is answered for `timeout`.

        Counts that could not be written are kept, and tried again.
        """
        wait_s = self._session.deadline(timeout) - monotonic()
        with self._lock:
            keys = list(self._pending)
        unanswered, failures = set(self._sent), []
        for first in range(0, len(keys), AT_ONCE):
            await self._send(keys[first : first + AT_ONCE], wait_s, unanswered)
            failures += [answer.exception() for answer in unanswered if answer.done() and answer.exception()][:1]
            unanswered = {answer for answer in unanswered if not answer.done()}
        await self._wait(unanswered, wait_s)
        unknown, self._unknown = self._unknown, None
        for failure in filter(None, (unknown, *failures, *(answer.exception() for answer in unanswered))):
            raise failure

    def disconnected(self) -> None:
        """Does nothing: the session sends unanswered increments again."""

    async def close(self) -> None:
        """Flushes, and stops writing. The fabric calls this as it closes."""
        if self._writer:
            self._writer.cancel()
        try:
            await self.flush()
        except Error as error:
            if not (self._pending or self._sent):
                raise
            raise OutcomeUnknown(self._unwritten(error)) from None
        finally:
            exiting.unregister(self._flush_at_exit)
            for answer in list(self._sent):
                answer.cancel()

    def _flush_at_exit(self, timeout_s: float) -> None:
        """Flushes from any thread, whether or not the fabric's loop is running. Logs what it cannot write."""
        loop = self._session.loop
        if not (self._pending or self._sent):
            return
        try:
            if loop.is_closed():
                raise Closed("the process ended with the fabric still open: close it first")
            if loop.is_running():
                asyncio.run_coroutine_threadsafe(self.flush(timeout=timeout_s), loop).result(timeout_s)
            elif not self._session.closer:
                loop.run_until_complete(asyncio.wait_for(self.flush(timeout=timeout_s), timeout_s))
        except (Error, TimeoutError, RuntimeError, concurrent.futures.CancelledError) as error:
            log.warning("%s", self._unwritten(str(error) or "there was no answer before the process ended"))

    def _unwritten(self, cause: object) -> str:
        left = [*self._pending.copy().items(), *self._sent.copy().values()]
        what = f"{sum(amount for _, amount in left):,} in counts, on {len(dict(left)):,} keys,"
        return f"{what} of the counter {shown(self.name)} may not be stored: {cause}"

    def _text(self, key: str | int) -> str:
        if type(key) is bool or not isinstance(key, str | int):
            raise Invalid(f"a counter's key is text or a whole number, not {type(key).__name__}")
        return str.__str__(key) if isinstance(key, str) else f"{key:d}"

    def _key(self, text: str) -> bytes:
        return self._prefix + to_bytes(text, "a key", MAX_KEY_BYTES - len(self._prefix))

    def _admit(self, text: str) -> int:
        """Checks a key that has no pending count, starts the writer if it is idle, and returns 0. Hold the lock."""
        self._key(text)
        if self._session.closer:
            raise Closed("the fabric is closed")
        if len(self._pending) >= MAX_KEYS:
            raise Overloaded(f"the counter {shown(self.name)} has {MAX_KEYS:,} keys to write: nothing was added", 1)
        if self._idle:
            self._idle = False
            self._session.dependents.add(self)
            exiting.register(self._flush_at_exit)
            self._session.loop.call_soon_threadsafe(self._start)
        return 0

    def _start(self) -> None:
        if not self._session.closer:
            self._writer = spawn_restarting(self._keep_writing, f"the writing of the counter {shown(self.name)}")

    async def _keep_writing(self) -> None:
        while True:
            await asyncio.sleep(FLUSH_EVERY_S)
            with self._lock:
                if not (self._pending or self._sent or self._unknown):
                    self._idle = True
                    self._session.dependents.discard(self)
                    exiting.unregister(self._flush_at_exit)
                    return
                keys = [key for key in self._pending if key not in self._latest]
            with contextlib.suppress(Overloaded, Unavailable):
                for first in range(0, len(keys), AT_ONCE):
                    await self._send(keys[first : first + AT_ONCE], FLUSH_EVERY_S, set())

    async def _send(self, keys: list[str], wait_s: float, sent: set[Answer]) -> None:
        """Sends these keys' pending counts, and adds the answers to wait for to `sent`.

        The deadline is `MAX_TIMEOUT_S`, so an increment is sent again for as long as the node remembers having applied
        it.
        """
        while len(self._sent) >= MAX_UNANSWERED:
            await self._wait(set(self._sent), wait_s, asyncio.FIRST_COMPLETED)
        sent.update(filter(None, map(self._latest.get, keys)))
        deadline, answers = monotonic() + MAX_TIMEOUT_S, []
        self._batches += 1
        with self._lock:
            for key in filter(self._pending.__contains__, keys):
                answer = self._session.request(b"SW.INCR", (self._key(key), self._pending[key]), True, deadline).answer
                self._sent[answer], self._latest[key] = (key, self._pending.pop(key)), answer
                answer.add_done_callback(self._settle)
                answers.append(answer)
        sent.update(answers)
        if len(keys) == AT_ONCE and answers:
            await asyncio.wait(answers, timeout=PAUSE_S)

    async def _wait(self, answers: set[Answer], wait_s: float, until: str = asyncio.ALL_COMPLETED) -> None:
        while answers:
            done, answers = await asyncio.wait(answers, timeout=wait_s, return_when=until)
            if not done:
                raise Unavailable(f"the counter {shown(self.name)} got no answer for {wait_s:.3g} s")
            if until == asyncio.FIRST_COMPLETED:
                return

    def _settle(self, answer: Answer) -> None:
        """Takes the answer to an increment. A refused one goes back to pending, and one of unknown outcome does not."""
        key, amount = self._sent.pop(answer)
        if self._latest.get(key) is answer:
            del self._latest[key]
        self._caches.wrote(self._name, [self._key(key)] if self._caches.active else ())
        if answer.cancelled() or not (error := answer.exception()):
            return
        error.args = (f"{amount:,} for {shown(key)} of the counter {shown(self.name)}: {error}",)
        if isinstance(error, OutcomeUnknown):
            self._unknown = error
        else:
            with self._lock:
                self._pending[key] = self._pending.get(key, 0) + amount
        self._failures.warning("could not write %s", str(error))
