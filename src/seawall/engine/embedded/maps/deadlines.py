"""Finds the slots whose TTL has run out.

A slot has at most one place in the heap. A key that is rewritten with a later deadline, or with none, keeps its place,
and is looked at again when its old deadline comes. So the heap grows with the keys and not with the writes.
"""

# mypyc: compile

from typing import Final, final

from librt.vecs import append, extend, vec
from mypy_extensions import i32, i64

_CHILDREN: Final = 4  # their deadlines share a cache line, and the heap is half as deep as a binary one


@final
class Deadlines:
    """A min-heap of `count` slots by deadline, in milliseconds."""

    __slots__ = ("_dues", "_places", "_slots", "count")

    def __init__(self) -> None:
        self.count: i64 = 0
        self._dues = vec[i64]()  # by place in the heap
        self._slots = vec[i32]()  # the same
        self._places = vec[i32]()  # by slot, or -1

    def add(self, slot: i64, deadline: i64) -> None:
        """Makes sure that `take_due` returns the slot no later than this deadline."""
        if slot >= len(self._places):
            self._places = extend(self._places, vec[i32]([-1] * (slot + 1024 - len(self._places))))
        place: i64 = int(self._places[slot])
        if place < 0:
            place = self.count
            self.count += 1
            if place == len(self._dues):
                self._dues = append(self._dues, 0)
                self._slots = append(self._slots, 0)
        elif self._dues[place] <= deadline:
            return
        while place:
            parent = (place - 1) // _CHILDREN
            if self._dues[parent] <= deadline:
                break
            self._set(place, int(self._slots[parent]), self._dues[parent])
            place = parent
        self._set(place, slot, deadline)

    @property
    def first(self) -> i64:
        """No slot is due before this. The heap must not be empty."""
        return self._dues[0]

    def any_due(self, now_ms: i64) -> bool:
        return self.count > 0 and self._dues[0] <= now_ms

    def due(self, now_ms: i64) -> list[int]:
        """The slots that may have expired. They stay in the heap."""
        slots, places = [], [0]
        while places:
            place = places.pop()
            if place < self.count and self._dues[place] <= now_ms:
                slots.append(int(self._slots[place]))
                places.extend(range(_CHILDREN * place + 1, _CHILDREN * (place + 1) + 1))
        return slots

    def take_due(self, now_ms: i64, limit: i64) -> list[int]:
        """Removes and returns slots that may have expired. The caller must add back those that have not."""
        slots: list[int] = []
        while len(slots) < limit and self.any_due(now_ms):
            slots.append(int(self._slots[0]))
            self._remove_first()
        return slots

    def _remove_first(self) -> None:
        dues, first = self._dues, int(self._slots[0])
        self.count = count = self.count - 1
        deadline = dues[count]
        place: i64 = 0
        while (child := _CHILDREN * place + 1) < count:
            soonest = child
            for other in range(child + 1, min(child + _CHILDREN, count)):
                if dues[other] < dues[soonest]:
                    soonest = other
            if dues[soonest] >= deadline:
                break
            self._set(place, int(self._slots[soonest]), dues[soonest])
            place = soonest
        self._set(place, int(self._slots[count]), deadline)
        self._places[first] = -1

    def _set(self, place: i64, slot: i64, deadline: i64) -> None:
        self._dues[place] = deadline
        self._slots[place] = int(slot)
        self._places[slot] = int(place)
