"""Rate limits for each caller, shared through the fabric.

A caller's *debt* is the seconds until it has its whole burst again. Each process remembers the debts that the node has
reported. The shared debt is never less, so a caller who is over the limit locally is refused with no round trip. While
the fabric does not answer, the local debts alone enforce the limit.
"""

import asyncio
import logging
from collections.abc import Callable
from hashlib import blake2b
from time import monotonic
from typing import Any

from seawall.admission.rate.buckets import Buckets
from seawall.admission.rate.rates import Verdict, checked_burst, parse_rate, verdict
from seawall.base.limits import MAX_LIMITER_NAME_BYTES
from seawall.base.names import shown
from seawall.base.quantities import Duration, seconds
from seawall.base.throttled_log import ThrottledLog
from seawall.client.codec import to_bytes
from seawall.client.connection.session import Session
from seawall.errors import Denied, Error, Invalid, Overloaded

log = logging.getLogger("seawall.client")

TIMEOUT_S = 0.25
REST_S = 1.0
"""After a failure, calls are judged locally for this long before the node is tried again."""
_SHORT_KEY = 64

Key = str | bytes | int


class RateLimit:
    """The mechanism behind both `Limiter` and the ASGI gate's `rate=`."""

    def __init__(
        self,
        name: str,
        rate: str,
        burst: int | None,
        session: Callable[[], Session | None] | None,
        *,
        never_raises: bool = False,
    ) -> None:
        """With no `session`, the limit is local. With `never_raises`, `Denied` is treated as an outage."""
        self.rate = parse_rate(rate)
        self.burst = checked_burst(self.rate, burst)
        self._name = to_bytes(name, "a limiter's name")
        if not 0 < len(self._name) <= MAX_LIMITER_NAME_BYTES:
            raise Invalid(f"a limiter's name must have 1 to {MAX_LIMITER_NAME_BYTES} bytes")
        self._session, self._never_raises = session, never_raises
        self._known = Buckets()
        self._resting_until = 0.0
        self._old_nodes = ThrottledLog(log, 3600)

    async def take(self, key: Key, cost: int, longest: float, burst: int) -> tuple[Verdict, float]:
        """Charges a call. Returns the verdict, and the seconds that an allowed call must wait, at most `longest`."""
        caller, charge, room = _caller(key), cost * self.rate.interval, burst * self.rate.interval
        answer = await self._ask(caller, charge, room + longest) if self._session else None
        allowed, debt = answer or self._known.take(caller, charge, room + longest, monotonic())
        found = verdict(allowed, debt, self.rate, burst, cost, local=bool(self._session and not answer))
        return found, debt - room if allowed and longest and debt - room > 1e-6 else 0.0

    async def _ask(self, caller: bytes, charge: float, ceiling: float) -> tuple[bool, float] | None:
        """Returns whether the shared limit allows the call and the caller's debt, or `None` if it cannot be reached."""
        session, asked_at = self._session and self._session(), monotonic()
        if not session or not session.connected or asked_at < self._resting_until:
            return None
        if (debt := self._known.debt(caller, asked_at)) + charge > ceiling + 1e-6:
            return False, debt
        if self._resting_until:
            self._resting_until = asked_at + REST_S  # one call finds out whether it is back
        try:
            allowed, owed = await self._send(session, caller, charge * 1e6, ceiling * 1e6)
        except Error as error:
            if isinstance(error, Denied) and not self._never_raises:
                self._resting_until = 0.0
                raise
            if not self._resting_until:
                log.warning("the limiter %s judges in this process alone for now: %s", shown(self._name), error)
            self._resting_until = monotonic() + REST_S
            return None
        self._resting_until, now = 0.0, monotonic()
        self._known.raise_to(caller, owed / 1e6 - (now - asked_at), now)
        return bool(allowed), owed / 1e6

    async def _send(self, session: Session, caller: bytes, charge_us: float, ceiling_us: float) -> Any:
        """Sends the charge with its fraction, which matters: at 600,000 calls a second, each costs 1.67 microseconds.

        A node of version 0.1.0 refuses fractions. It is asked again in whole numbers, so the limit stays shared.
        """
        deadline = monotonic() + TIMEOUT_S
        exact = self._name, caller, b"%.15g" % charge_us, b"%.15g" % ceiling_us
        try:
            return await session.request(b"SW.TAKE", exact, False, deadline).answer
        except Invalid:
            whole = self._name, caller, int(charge_us), round(ceiling_us)
            reply = await session.request(b"SW.TAKE", whole, False, deadline).answer
        self._old_nodes.warning("the limiter %s counts whole microseconds: upgrade its node", shown(self._name))
        return reply


class Limiter:
    """A rate limit for each caller, from `Fabric.limiter`. Limiters of one name share their counts across processes."""

    def __init__(self, session: Session, name: str, rate: str, burst: int | None) -> None:
        self.name = name
        self._session, self._spaced = session, burst is None
        self._rate_limit = RateLimit(name, rate, burst, lambda: session)

    async def check(self, key: Key = "", *, cost: int = 1) -> Verdict:
        """Counts a call by the caller `key` if it is within the limit, and returns a verdict that is true if so.

        It answers within a quarter of a second. If the fabric does not, this process judges alone.
        """
        self._check(cost)
        return (await self._rate_limit.take(key, cost, 0, self._rate_limit.burst))[0]

    async def wait(self, key: Key = "", *, cost: int = 1, timeout: Duration | None = None) -> None:
        """Waits for this call's turn. Calls are spaced evenly, unless the limiter was given a burst.

        If the turn is more than `timeout` away, it raises `Overloaded` at once and counts nothing.
        """
        self._check(cost)
        longest = self._session.timeout if timeout is None else min(seconds(timeout, "timeout"), 1e8)
        found, delay = await self._rate_limit.take(key, cost, longest, cost if self._spaced else self._rate_limit.burst)
        if not found.allowed:
            raise Overloaded(
                f"the next turn under the limiter {self.name!r} is {found.retry_after:.3g} s away, "
                f"and the timeout is {longest:g} s",
                found.retry_after - longest,
            )
        await asyncio.sleep(delay)

    def _check(self, cost: int) -> None:
        self._session.check_usable()
        if type(cost) is not int or not 1 <= cost <= self._rate_limit.burst:
            raise Invalid(f"cost must be a whole number from 1 to the burst, {self._rate_limit.burst}, not {cost!r}")


def _caller(key: Key) -> bytes:
    if isinstance(key, str):
        key = key.encode(errors="surrogatepass")
    elif type(key) is int:
        key = b"%d" % key
    elif not isinstance(key, bytes):
        raise Invalid(f"a caller is named by text, bytes or a whole number, not by {type(key).__name__}")
    return key if len(key) <= _SHORT_KEY else key[:32] + blake2b(key, digest_size=16).hexdigest().encode()
