"""The keys of one map that changed lately, each with the number of its last change. It does no I/O."""

import secrets
from collections import OrderedDict
from itertools import takewhile

from msgspec import Struct

from seawall.base.records import Record

MAX_KEYS = 16_384
KEY_OVERHEAD_BYTES = 200


class Changed(Struct):
    """The keys that a near cache must invalidate to be current up to `head`.

    Caches that ask from the same position share one, and so share its `encoded` reply.
    """

    epoch: bytes
    head: int
    keys: list[tuple[bytes, int]] | None
    """Each key with the number of its last change, or `None` if any key may have changed."""
    encoded: bytes | None = None


class ChangedKeys:
    """Knows every key that changed after event `start`, up to `head`. `size` is its memory, in bytes.

    Each instance has a new `epoch`, so that a position given out by another is never mistaken for one of its own.
    """

    def __init__(self, head: int) -> None:
        self.epoch = secrets.token_hex(8).encode()
        self.start = self.head = head
        self.size = 0
        self._numbers: OrderedDict[bytes, int] = OrderedDict()
        self._last: tuple[int | None, Changed] | None = None

    def add(self, record: Record) -> None:
        numbers = self._numbers
        for number, key in enumerate(record.keys, record.after + 1):
            if numbers.pop(key := key or b"", None) is None:
                self.size += len(key) + KEY_OVERHEAD_BYTES
            numbers[key] = number
        self.head, self._last = record.after + len(record.keys), None
        while len(numbers) > MAX_KEYS:
            self._drop_oldest()

    def since(self, epoch: bytes, number: int) -> Changed:
        """The changes after a position. If that is unknown or too old, the result says that any key may differ."""
        after = number if epoch == self.epoch and self.start <= number <= self.head else None
        if not self._last or self._last[0] != after:
            newer = takewhile(lambda change: change[1] > number, reversed(self._numbers.items()))
            self._last = after, Changed(self.epoch, self.head, None if after is None else list(newer))
        return self._last[1]

    def drop_through(self, number: int) -> None:
        """Forgets the keys whose last change is at or before event `number`."""
        while self._numbers and next(iter(self._numbers.values())) <= number:
            self._drop_oldest()

    def shrink(self, size: int) -> None:
        while self.size > size:
            self._drop_oldest()

    def _drop_oldest(self) -> None:
        key, self.start = self._numbers.popitem(last=False)
        self.size -= len(key) + KEY_OVERHEAD_BYTES
        self._last = None
