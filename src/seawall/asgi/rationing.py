"""The gate's limit for each caller: in this process, or shared through a fabric."""

import asyncio
import logging
from collections.abc import Callable
from time import monotonic

from seawall.admission.rates import Verdict
from seawall.admission.refusals import Headers, policy_header, remaining_header
from seawall.asgi.types import Scope
from seawall.client.fabric import Fabric, connect
from seawall.client.limiter import Ledger
from seawall.errors import Error

log = logging.getLogger("seawall.gate")

RECONNECT_EVERY = 1.0
FIRST_WAIT = 0.25
MAX_PACED = 10_000

Key = Callable[[Scope], str | bytes | int | None]


class Rationing:
    def __init__(self, name: str, rate: str, burst: int | None, pace: float, key: Key, fabric: Fabric | str | None):
        self._fabric = fabric = connect(fabric) if isinstance(fabric, str) else fabric
        self._ledger = Ledger(name, rate, 1 if pace and burst is None else burst, fabric.session if fabric else None)
        self._key, self._pace, self._paced = key, pace, 0
        self._policy = policy_header(self._ledger.rate)
        self._opening: asyncio.Task[None] | None = None

    async def judge(self, scope: Scope, patience: float | None) -> tuple[Verdict | None, Headers]:
        """Takes as long as the request is paced for. There is no verdict on a caller that has no key."""
        if (caller := self._key(scope)) is None:
            return None, []
        if self._fabric and not self._opening and not self._fabric.session():
            self._opening = asyncio.create_task(self._open(self._fabric))
            await asyncio.wait([self._opening], timeout=FIRST_WAIT)
        longest = min(self._pace, patience or self._pace) if self._paced < MAX_PACED else 0
        verdict, delay = await self._ledger.take(caller, 1, longest, self._ledger.burst)
        if delay:
            self._paced += 1
            try:
                await asyncio.sleep(delay)
            finally:
                self._paced -= 1
        return verdict, [self._policy, remaining_header(verdict)]

    @property
    def paces(self) -> bool:
        return self._pace > 0

    async def close(self) -> None:
        """Closes the fabric only if it was opened here."""
        if self._opening and self._fabric:
            self._opening.cancel()
            await self._fabric.close()

    @staticmethod
    async def _open(fabric: Fabric) -> None:
        logged_at = -60.0
        while True:
            try:
                await fabric
                return
            except Error as error:
                if monotonic() - logged_at >= 60:
                    logged_at = monotonic()
                    log.warning("callers are limited in this process alone: %s", error)
            await asyncio.sleep(RECONNECT_EVERY)
