"""A table of objects by rising ids. It takes a fifth of a dictionary's memory, and can be read on from any id."""

# mypyc: compile

from typing import Generic, TypeVar, final

from librt.vecs import append, vec
from mypy_extensions import i64

T = TypeVar("T")


@final
class ById(Generic[T]):
    """Two columns in the order of the ids. A removal leaves a hole, and holes are closed once they are the majority."""

    def __init__(self) -> None:
        self._ids = vec[i64]()
        self._items: list[T | None] = []
        self._count = 0

    def add(self, id: i64, item: T) -> None:
        """`id` must be above every earlier one."""
        self._ids = append(self._ids, id)
        self._items.append(item)
        self._count += 1

    def remove(self, id: i64) -> None:
        index = self._index_after(id) - 1
        if index < 0 or self._ids[index] != id or self._items[index] is None:
            raise KeyError(id)
        self._items[index] = None
        self._count -= 1
        if 2 * self._count < len(self._items):
            self._ids = vec[i64]([self._ids[at] for at, item in enumerate(self._items) if item is not None])
            self._items = [item for item in self._items if item is not None]

    def after(self, id: int, most: int) -> list[T]:
        """The first `most` objects whose ids are above `id`."""
        found: list[T] = []
        for index in range(self._index_after(id), len(self._items)):
            if len(found) == most:
                break
            if (item := self._items[index]) is not None:
                found.append(item)
        return found

    def values(self) -> list[T]:
        return [item for item in self._items if item is not None]

    def __len__(self) -> int:
        return self._count

    def __bool__(self) -> bool:
        return self._count > 0

    def _index_after(self, id: i64) -> i64:
        low: i64 = 0
        high: i64 = len(self._ids)
        while low < high:
            middle = (low + high) >> 1
            if self._ids[middle] <= id:
                low = middle + 1
            else:
                high = middle
        return low
