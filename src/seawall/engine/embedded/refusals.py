"""Which writes get `Full`. `engine.room` states the rule."""

import logging

from seawall.base.limits import KIB, MIB
from seawall.base.names import SYSTEM_PREFIX, map_of
from seawall.base.quantities import format_size
from seawall.base.throttled_log import ThrottledLog
from seawall.engine import contract as ops
from seawall.engine.embedded.eviction import Eviction
from seawall.engine.embedded.index import NO_SLOT
from seawall.engine.embedded.maps import Maps
from seawall.engine.embedded.maps.entries import memory_for
from seawall.engine.embedded.store import Store
from seawall.engine.room import is_evictable
from seawall.errors import Full
from seawall.events import ALERTS

logger = logging.getLogger("seawall.engine")

LEASE_RESERVE_BYTES = 4 * MIB
RESERVED_JOBS = 10_000
JOB_STATE_BYTES = KIB
"""A full node still takes leases up to `LEASE_RESERVE_BYTES`, and `RESERVED_JOBS` small job states in each database."""

_ALERTS = ALERTS.encode()
_SYSTEM_MAP = map_of(SYSTEM_PREFIX)


class Refusals:
    """Raises `Full` for a write that has no room, and reports that the node is full."""

    def __init__(self, store: Store, maps: Maps, eviction: Eviction, max_memory: int) -> None:
        self._store, self._maps, self._eviction, self._max_memory = store, maps, eviction, max_memory
        self._log = ThrottledLog(logger)

    @property
    def possible(self) -> bool:
        """Whether `check` may refuse anything. It stays the same throughout a transaction."""
        return self._store.disk.full or self._maps.size >= self._max_memory

    def check(self, op: ops.Op) -> None:
        """Raises `Full` if the operation needs room of a kind that has run out."""
        room, maps = op.traits.room, self._maps
        if room == "none" or (op.traits.on == "topic" and op.subject == _ALERTS):
            return
        if room == "lease":
            if maps.lease_size < LEASE_RESERVE_BYTES:
                return
            if maps.size - maps.evictable_size >= self._max_memory:
                raise self._no_memory("maps and leases")
        elif room == "leased_value" and self._is_job_state(op.db, op.keys[0], op.values[0]):
            return
        elif op.traits.on == "keys" and maps.ordinary_size >= self._max_memory and maps.would_grow(op):
            raise self._no_memory("maps")
        if self._store.disk.full:
            raise self._store.no_room("what is left is kept for deletes")

    def check_cached_result(self, op: ops.Renew) -> None:
        """Refuses a cached result that would be evicted at once. Its caller then keeps it, and need not recompute."""
        if not op.values or not is_evictable(op.key):
            return
        room = self._max_memory - self._maps.ordinary_size
        if (size := int(memory_for(op.key, op.values[0], op.ttl != 0))) > room:
            raise Full(
                f"a cached result of {format_size(size)} does not fit in the {format_size(max(room, 0))} of memory "
                "that the node's maps leave: delete some entries, or raise max_memory"
            )
        if self._eviction.disk_shortage:
            raise self._store.no_room("cached results give way first")

    def note(self, refusal: Full) -> None:
        self._eviction.counts.refused_full += 1
        self._log.warning("the node is full, and refused a write: %s", str(refusal))

    def _is_job_state(self, db: int, key: bytes, value: bytes) -> bool:
        if not key.startswith(SYSTEM_PREFIX) or is_evictable(key) or len(key) + len(value) > JOB_STATE_BYTES:
            return False
        space = self._maps.spaces[db]
        jobs = space.members.count(_SYSTEM_MAP) - space.evictable.count
        return jobs < RESERVED_JOBS or space.index.find(key) != NO_SLOT

    def _no_memory(self, what: str) -> Full:
        limit = format_size(self._max_memory)
        return Full(f"the node's {what} fill its {limit} of memory: delete some entries, or raise max_memory")
