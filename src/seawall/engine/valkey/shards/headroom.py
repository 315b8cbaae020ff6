"""Decides how to send writes to a shard that has reached its `maxmemory`. It does no I/O, and is given the time.

Valkey refuses a whole call when it is out of memory, so nothing of that call has run. The shard's writes then wait, in
order, until eviction has made room or has found nothing to evict.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from seawall.base.limits import MIB
from seawall.engine.valkey.net.info import number

DECIDED_FOR_S = 0.25
"""For how long one reading of a shard's memory decides which writes are admitted. After that, Valkey decides again."""

BUFFERS_REPORTED_AFTER_S = 1.0
"""Valkey keeps a buffer as large as a connection's last large argument, and takes up to this long to report it."""

LEAST_RESERVE_BYTES = 4 * MIB
"""A full shard keeps at least this much above its limit for leases, jobs' states, alerts and shared rate limits."""
LOW_RESERVE_BYTES = 3 * MIB
"""With less reserve than this, shared rate limits take no new callers, so that they cannot crowd out jobs or alerts."""


class Memory(NamedTuple):
    """A server's memory in bytes, as Valkey counts it against `maxmemory`. 0 stands for unknown, or no limit."""

    used: int = 0
    limit: int = 0
    buffers: int = 0
    """The part of `used` that holds clients' requests and replies."""

    @classmethod
    def from_info(cls, info: Mapping[str, str]) -> "Memory":
        used = number(info, "used_memory") - number(info, "mem_not_counted_for_evict")
        return cls(used, number(info, "maxmemory"), number(info, "mem_clients_normal"))

    @property
    def data(self) -> int:
        """The bytes that count toward being full.

        Buffers are temporary, so they must not refuse a write or trim a spool.
        """
        return max(1, self.used - self.buffers) if self.used else 0

    @property
    def slack(self) -> int:
        """By how many bytes the writes that begin below the limit may overshoot it."""
        return self.limit // 64


class Admission(NamedTuple):
    """How to send one call of writes."""

    past_limit: bool
    """Whether Valkey is to run it even if it is out of memory."""
    fullness: int
    """What the script may add.

    0: any data. 1: only leases, jobs' states, alerts and callers of shared limits. 2: the same, without those callers.
    3: nothing.
    """


USUAL, ADMITTED = Admission(past_limit=False, fullness=0), Admission(past_limit=True, fullness=0)
FULL, RESERVE_LOW, RESERVE_SPENT = (Admission(past_limit=True, fullness=fullness) for fullness in (1, 2, 3))


class Headroom:
    """One shard's memory state: it takes writes as usual, or they wait for eviction, or it is full."""

    def __init__(self) -> None:
        self.wait = 0
        """Nonzero while writes wait for eviction. Each wait has a new number, so that two can be told apart."""
        self._waits = 0
        self.wanted_bytes = self.ordinary_bytes = 0
        """`wanted_bytes` is the largest waiting call. `ordinary_bytes` is the same, not counting evictable entries."""
        self._room_bytes = self._left_bytes = 0  # what the last reading allowed, and what is left of that
        self._decided_until = self._buffer_unreported_until = 0.0
        self._buffer_bytes = 0
        self._limit = self._reserve_bytes = self._reserve_starts_at = 0

    def refused(self, size: int, evictable_bytes: int) -> None:
        """Notes that Valkey was out of memory for a call of `size` bytes, and starts a wait if there is none."""
        if not self.wait:
            self.wait = self._waits = self._waits + 1
            self.wanted_bytes = self.ordinary_bytes = 0
        self.wanted_bytes = max(self.wanted_bytes, size)
        self.ordinary_bytes = max(self.ordinary_bytes, size - evictable_bytes)

    def sent_argument(self, size: int, now: float) -> None:
        """Notes the bytes of a refused call's largest argument, for which Valkey keeps a buffer."""
        if size >= self.unreported_buffer_bytes(now):
            self._buffer_bytes, self._buffer_unreported_until = size, now + BUFFERS_REPORTED_AFTER_S

    def unreported_buffer_bytes(self, now: float) -> int:
        return self._buffer_bytes if now < self._buffer_unreported_until else 0

    def resume(self, memory: Memory, now: float) -> None:
        """Ends the wait, and shares out the room that `memory` shows. If there is none, the shard is full."""
        self.wait, self._decided_until = 0, now + DECIDED_FOR_S
        free = min(memory.limit - memory.data, self.wanted_bytes)  # other nodes may be taking the same room
        self._room_bytes = self._left_bytes = free + memory.slack if memory.used and free >= 0 else 0
        # The reserve starts at the limit, or above it if the shard was already there, as when the limit is lowered.
        data = memory.data
        if memory.limit != self._limit:
            self._limit, self._reserve_starts_at = memory.limit, data
        self._reserve_starts_at = max(memory.limit, min(self._reserve_starts_at, data))
        reserve = max(LEAST_RESERVE_BYTES, memory.limit // 64) + memory.slack
        self._reserve_bytes = max(0, reserve - max(0, data - self._reserve_starts_at))

    def is_rationed(self, now: float) -> bool:
        """Whether the room that was last shared out still decides how calls are sent."""
        return now < self._decided_until

    def most_call_bytes(self, now: float) -> float:
        """The size limit for a call. It makes a write that cannot fit go alone, so that no other is refused with it."""
        return self._room_bytes if self.is_rationed(now) and 0 < self._room_bytes < self.wanted_bytes else math.inf

    def admit(self, size: int, reserved_bytes: int, now: float) -> Admission:
        """Decides how to send a call of `size` bytes, of which `reserved_bytes` may come from the reserve."""
        if not self.is_rationed(now):
            return USUAL
        if size <= self._left_bytes:
            self._left_bytes -= size
            return ADMITTED
        if self._room_bytes and not self._room_bytes < size <= self.wanted_bytes:
            return USUAL  # eviction has not yet tried to make room for it
        if reserved_bytes > self._reserve_bytes:
            return RESERVE_SPENT
        self._reserve_bytes -= reserved_bytes
        return FULL if self._reserve_bytes >= LOW_RESERVE_BYTES else RESERVE_LOW
