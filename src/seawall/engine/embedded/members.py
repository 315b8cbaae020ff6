"""Lists the slots of each map in a stable order, so that an index into the list can be a scan's cursor.

A map costs one small array, and nothing once it is empty. A slot never moves within it: a removed one leaves a hole,
and the holes form a free list.
"""

from array import array
from collections.abc import Sequence

_COUNT, _FIRST_HOLE, _START = 0, 1, 2  # a hole holds ~(the next hole's place), and 0 ends the chain


class Members:
    """An array of slots for each map. Its first two items are the number of entries and the first hole's place."""

    __slots__ = ("_maps",)

    def __init__(self) -> None:
        self._maps: dict[bytes, array[int]] = {}

    def add(self, name: bytes, slot: int) -> int:
        """Returns the slot's place in the map."""
        slots = self._maps.get(name)
        if slots is None:
            self._maps[name] = array("i", (1, 0, slot))
            return _START
        slots[_COUNT] += 1
        place = slots[_FIRST_HOLE]
        if not place:
            slots.append(slot)
            return len(slots) - 1
        slots[_FIRST_HOLE], slots[place] = ~slots[place], slot
        return place

    def remove(self, name: bytes, place: int) -> None:
        slots = self._maps[name]
        slots[_COUNT] -= 1
        if slots[_COUNT]:
            slots[place], slots[_FIRST_HOLE] = ~slots[_FIRST_HOLE], place
        else:
            del self._maps[name]

    def count(self, name: bytes) -> int:
        return self._maps[name][_COUNT] if name in self._maps else 0

    def page(self, name: bytes, cursor: int, count: int) -> tuple[Sequence[int], bool]:
        """The slots at `count` places from `cursor`, negative for holes, and whether there are more places."""
        slots = self._maps.get(name, ())
        end = _START + cursor + count
        return slots[_START + cursor : end], end < len(slots)

    def __len__(self) -> int:
        return len(self._maps)
