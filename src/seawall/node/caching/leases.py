"""Wakes the clients that wait for a lease to end.

The node that ends a lease tells all the others. In case the holder has died or that message is lost, a node also reads
the lease whenever it is due to expire. It does so once, however many of its clients wait.
"""

import asyncio
from collections import Counter

from seawall.engine import contract as ops
from seawall.node.calls import call
from seawall.node.peers import Peers

Lease = tuple[int, bytes, int]
"""Database, key and token."""


class Leases:
    """The leases that this node's clients wait for, with one task that watches each."""

    def __init__(self, engine: ops.Engine, peers: Peers) -> None:
        self._engine, self._peers = engine, peers
        self._watches: dict[Lease, asyncio.Task[None]] = {}
        self._waiters: Counter[Lease] = Counter()
        peers.handle("lease", Lease, lambda sender, lease: self._wake(lease))

    async def wait(self, lease: Lease, timeout: float) -> bool:
        """Waits up to `timeout` seconds for the lease to end. Returns whether it has."""
        if lease not in self._watches:
            self._watches[lease] = asyncio.create_task(self._watch(*lease))
        watch = self._watches[lease]
        self._waiters[lease] += 1
        try:
            await asyncio.wait([watch], timeout=timeout)
            return watch.cancelled() or (watch.done() and watch.result() is None)
        finally:
            self._waiters[lease] -= 1
            if not self._waiters[lease]:
                del self._waiters[lease], self._watches[lease]
                watch.cancel()

    def ended(self, lease: Lease) -> None:
        """Wakes those who wait for the lease, on every node."""
        self._wake(lease)
        self._peers.tell("lease", lease)

    def _wake(self, lease: Lease) -> None:
        if watch := self._watches.get(lease):
            watch.cancel()

    async def _watch(self, db: int, key: bytes, token: int) -> None:
        while True:
            (entry,) = await call(self._engine.read, ops.Inspect(ops.LEASES + db, key, False))
            if not entry or entry.version != token:
                return
            await asyncio.sleep((entry.ttl + 1) / 1000)
