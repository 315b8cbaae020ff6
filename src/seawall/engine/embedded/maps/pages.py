"""Knows which pages of a database a checkpoint must write, and their size.

A page holds the rows of `PAGE_SLOTS` consecutive slots, so that checkpoints and restarts work in bulk. A row longer
than `SHARED_ROW_BYTES` is left out, and is a page of its own. So a change has at most 256 KiB of other rows rewritten.
"""

# mypyc: compile

from typing import Final, final

from librt.vecs import append, vec
from mypy_extensions import i64

PAGE_BITS: Final = 7
PAGE_SLOTS: Final = 1 << PAGE_BITS
SHARED_ROW_BYTES: Final = 2048
ALONE: Final = 1 << 32
"""The number of a page with one long row is this plus its slot."""


def page_of(slot: i64, row_bytes: i64) -> i64:
    if row_bytes > SHARED_ROW_BYTES:
        return ALONE + slot
    return slot >> PAGE_BITS


@final
class Pages:
    """The size in bytes of each page of one database, and the numbers of those that differ from the checkpoint."""

    __slots__ = ("_alone", "_shared", "dirty", "dirty_bytes")

    def __init__(self) -> None:
        self.dirty: set[int] = set()
        self.dirty_bytes: i64 = 0
        # By number, a page's state: twice its size, plus 1 if it is dirty. That spares most changes a look in `dirty`.
        self._shared = vec[i64]()
        self._alone: dict[int, int] = {}

    def changed(self, slot: i64, old_bytes: i64, new_bytes: i64) -> None:
        """Notes a change to a slot, given the lengths of its row before and after. An empty slot has no row."""
        if old_bytes <= SHARED_ROW_BYTES and new_bytes <= SHARED_ROW_BYTES:
            number, growth = slot >> PAGE_BITS, new_bytes - old_bytes
            if number < len(self._shared) and self._shared[number] & 1:  # the usual case, without the calls
                self._shared[number] += 2 * growth
                self.dirty_bytes += growth
            elif old_bytes or new_bytes:
                self.mark(number, growth)
            return
        if old_bytes:
            self.mark(page_of(slot, old_bytes), -old_bytes)
        if new_bytes:
            self.mark(page_of(slot, new_bytes), new_bytes)

    def loaded(self, number: i64, size: i64) -> None:
        """Notes a page that was read from the checkpoint."""
        self._set_state(number, 2 * size)

    def cleared(self) -> None:
        for number in [*range(len(self._shared)), *self._alone]:
            if size := self._state(number) >> 1:
                self.mark(number, -size)

    def mark(self, number: i64, growth: i64) -> None:
        """Marks a page as dirty, and adds to its size."""
        state = self._state(number)
        if not state & 1:
            self.dirty.add(number)
            self.dirty_bytes += state >> 1
        self.dirty_bytes += growth
        self._set_state(number, (state | 1) + 2 * growth)

    def mark_clean(self, number: i64) -> None:
        state = self._state(number)
        if state & 1:
            self.dirty.remove(number)
            self.dirty_bytes -= state >> 1
            self._set_state(number, state - 1)

    def _state(self, number: i64) -> i64:
        if number < len(self._shared):
            return self._shared[number]
        return self._alone.get(number, 0)

    def _set_state(self, number: i64, state: i64) -> None:
        if number < ALONE:
            while len(self._shared) <= number:
                self._shared = append(self._shared, 0)
            self._shared[number] = state
        elif state:
            self._alone[number] = state
        else:
            self._alone.pop(number, None)
