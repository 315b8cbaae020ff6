"""Keeps results in the process while the fabric is down or full."""

from collections import OrderedDict

from seawall.base.limits import MIB

MAX_BYTES = 16 * MIB
ENTRY_OVERHEAD_BYTES = 500


class Fallback:
    """One function's encoded results, each with an expiry time. Past `MAX_BYTES`, the oldest are evicted."""

    def __init__(self) -> None:
        self._entries: OrderedDict[bytes, tuple[bytes, float]] = OrderedDict()
        self._size = 0

    def get(self, key: bytes, now: float) -> bytes | None:
        raw, expires = self._entries.get(key, (None, 0))
        return raw if now < expires else None

    def put(self, key: bytes, raw: bytes, expires: float) -> None:
        self.drop(key)
        self._entries[key] = raw, expires
        self._size += len(raw) + ENTRY_OVERHEAD_BYTES
        while self._size > MAX_BYTES and len(self._entries) > 1:
            self.drop(next(iter(self._entries)))

    def clear(self) -> None:
        self._entries.clear()
        self._size = 0

    def drop(self, key: bytes) -> None:
        if entry := self._entries.pop(key, None):
            self._size -= len(entry[0]) + ENTRY_OVERHEAD_BYTES
