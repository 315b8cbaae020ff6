"""Finds a key's slot, in a hash table with linear probing.

A `dict` would cost each entry a key object and an int, which together are as large as a typical entry, and it would
stop the loop to grow. Here a key costs a cell of 8 bytes, and the table is in shards that grow one at a time. The hash
is Python's own for bytes, which is keyed anew in each process, so a client cannot choose keys that collide.
"""

# mypyc: compile

from abc import abstractmethod
from typing import Final

from librt.vecs import vec
from mypy_extensions import i64

NO_SLOT: Final = -1

_SHARDS: Final = 256  # the low 8 bits of a hash choose the shard
_TAG: Final = 0x7FFFFFFF00000000
"""The bits of a cell that are those of its key's hash. The lowest of them say where in the shard the probe starts."""
_SLOT: Final = 0xFFFFFFFF
"""The bits of a cell that hold its slot plus 1. An empty cell is 0."""


class Index:
    """The slot of each key. The keys themselves are in the slots, which a subclass reads."""

    __slots__ = ("_counts", "_shards")

    def __init__(self) -> None:
        self._shards = vec[vec[i64]]([vec[i64]([0])] * _SHARDS)  # they share one cell, and grow before it is written
        self._counts = vec[i64]([0] * _SHARDS)

    @abstractmethod
    def holds(self, slot: i64, key: bytes) -> bool:
        """Whether this slot has this key."""

    def find(self, key: bytes) -> i64:
        """The key's slot, or `NO_SLOT`."""
        code: i64 = hash(key)
        cells = self._shards[code & (_SHARDS - 1)]
        return (cells[self._probe(cells, code, key)] & _SLOT) - 1

    def _probe(self, cells: vec[i64], code: i64, key: bytes) -> i64:
        """The place of the key's cell in its shard, or else of the empty cell that it would take."""
        mask: i64 = len(cells) - 1
        at = code >> 32 & mask
        while cell := cells[at]:
            if not (cell ^ code) & _TAG and self.holds((cell & _SLOT) - 1, key):
                break
            at = (at + 1) & mask
        return at

    def guess(self, keys: list[bytes]) -> vec[i64]:
        """For each key, the first slot with its hash, or `NO_SLOT` if it is certainly absent. A guess is rarely wrong.

        A look-up is mostly cache misses, and the processor overlaps those only in a short loop. So this hashes in one
        loop and probes in another, and leaves it to the caller to compare the keys.
        """
        found = vec[i64]([hash(key) for key in keys])
        shards = self._shards
        for number in range(len(found)):
            code = found[number]
            cells = shards[code & (_SHARDS - 1)]
            mask: i64 = len(cells) - 1
            at = code >> 32 & mask
            while (cell := cells[at]) and (cell ^ code) & _TAG:
                at = (at + 1) & mask
            found[number] = (cell & _SLOT) - 1
        return found

    def find_or_add(self, key: bytes, free_slot: i64) -> i64:
        """The key's slot. If it has none it gets `free_slot`, which the caller must then fill."""
        code: i64 = hash(key)
        shard = code & (_SHARDS - 1)
        cells, count = self._shards[shard], self._counts[shard] + 1
        if 4 * count > 3 * len(cells):
            cells = self._shards[shard] = _rehashed(cells, 2 * len(cells))
        at = self._probe(cells, code, key)
        if cell := cells[at]:
            return (cell & _SLOT) - 1
        cells[at] = code & _TAG | (free_slot + 1)
        self._counts[shard] = count
        return free_slot

    def remove(self, key: bytes, slot: i64) -> None:
        """Removes a key that has this slot. Later cells move back into the gap, so no probe ends early."""
        code: i64 = hash(key)
        shard = code & (_SHARDS - 1)
        cells = self._shards[shard]
        mask: i64 = len(cells) - 1
        gap = code >> 32 & mask
        while cells[gap] & _SLOT != slot + 1:
            gap = (gap + 1) & mask
        at = (gap + 1) & mask
        while cell := cells[at]:
            if (at - (cell >> 32)) & mask >= (at - gap) & mask:  # its probe starts at the gap or before
                cells[gap] = cell
                gap = at
            at = (at + 1) & mask
        cells[gap] = 0
        self._counts[shard] -= 1

    def reserve(self, keys: i64) -> None:
        """Grows the shards at once to the size that this many keys would bring them to."""
        size: i64 = 1
        while 3 * size * _SHARDS < 4 * keys:
            size *= 2
        for shard in range(_SHARDS):
            if len(self._shards[shard]) < size:
                self._shards[shard] = _rehashed(self._shards[shard], size)


def _rehashed(old: vec[i64], size: i64) -> vec[i64]:
    cells = vec[i64]([0] * size)
    mask = size - 1
    for cell in old:
        if cell:
            at = cell >> 32 & mask
            while cells[at]:
                at = (at + 1) & mask
            cells[at] = cell
    return cells
