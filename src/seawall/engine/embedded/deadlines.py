"""Finds the slots whose TTL has run out.

A key that is rewritten with a later deadline keeps its one place in the heap, so the heap grows with the keys and not
with the writes.
"""

import heapq
from array import array
from collections.abc import Iterator

_SLOT_BITS = 32


class Deadlines:
    """A min-heap of slots by deadline, in milliseconds. Each item packs a deadline and a slot into one integer."""

    __slots__ = ("_queued", "heap")

    def __init__(self) -> None:
        self.heap: list[int] = []
        self._queued: array[int] = array("q")  # by slot, the time for which it is in the heap, or 0

    def add(self, slot: int, deadline: int) -> None:
        """Makes sure that `take_due` returns the slot no later than this deadline."""
        queued = self._queued
        if slot >= len(queued):
            queued.frombytes(bytes(queued.itemsize * (slot + 1024 - len(queued))))
        if 0 < queued[slot] <= deadline:
            return
        queued[slot] = deadline
        heapq.heappush(self.heap, deadline << _SLOT_BITS | slot)
        if len(self.heap) > 2 * len(queued):
            self.heap = sorted(due << _SLOT_BITS | slot for slot, due in enumerate(queued) if due)

    @property
    def first(self) -> int:
        """No slot is due before this. The heap must not be empty."""
        return self.heap[0] >> _SLOT_BITS

    def any_due(self, now: int) -> bool:
        return bool(self.heap) and self.heap[0] >> _SLOT_BITS <= now

    def due(self, now: int) -> Iterator[int]:
        """Yields the slots that may have expired, without removing them."""
        places = [0]
        while places:
            place = places.pop()
            if place < len(self.heap) and self.heap[place] >> _SLOT_BITS <= now:
                yield self.heap[place] % (1 << _SLOT_BITS)
                places += 2 * place + 1, 2 * place + 2

    def take_due(self, now: int, limit: int) -> list[int]:
        """Removes and returns slots that may have expired. The caller must add back those that have not."""
        slots = []
        while limit and self.any_due(now):
            due, slot = divmod(heapq.heappop(self.heap), 1 << _SLOT_BITS)
            limit -= 1
            if self._queued[slot] == due:
                self._queued[slot] = 0
                slots.append(slot)
        return slots
