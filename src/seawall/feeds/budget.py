"""The one memory budget that all of a node's feeds share.

| Use       | What it counts                           | When memory is short                          |
|-----------|------------------------------------------|-----------------------------------------------|
| `cached`  | Batches, snapshot pages and rounds       | Evicted first, since they can be made again   |
| `indexed` | Conflation's indexes                     | Shrunk to half of the budget                  |
| `unsent`  | Frames that a full socket has not taken  | Cannot be freed, so new writes are kept small |

Inline delivery's frames wait only for their links' next step. They are counted apart, as `gathered`, and have a bound
of their own.
"""

# mypyc: compile

from collections import OrderedDict
from typing import Final, Protocol, final

from mypy_extensions import i64

QUANTUM_BYTES: Final = 384 * 1024
"""About the most that one connection is sent in one turn."""

SMALL_WRITE_BYTES: Final = 8 * 1024
_MOST_GATHERED_BYTES: Final = 16 * 1024 * 1024  # however large the budget: the loop does nothing else as they gather


class Cached(Protocol):
    """An entry that the budget can evict."""

    def evict(self) -> None: ...


class Index(Protocol):
    """A conflation index, with its size in bytes."""

    size: int

    def shrink(self) -> None:
        """Uses less memory, if need be by forgetting everything."""


@final
class Budget:
    """Counts the bytes that feeds hold, and evicts the least recently used entries to stay within `limit`."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.cached = self.indexed = self.unsent = 0
        self.gathered: i64 = 0
        """The weight of the events that inline delivery has left with links, counted once for each link."""
        self._most_gathered: i64 = min(limit // 4, _MOST_GATHERED_BYTES)
        self.tight = False
        """Whether so much is stuck in sockets that further writes must be small."""
        self._entries: OrderedDict[Cached, int] = OrderedDict()  # the least recently used first
        self._unused: set[Cached] = set()
        self._indexes: dict[Index, None] = {}
        self._frames: dict[int, int] = {}  # how many sockets hold each frame, by its id

    @property
    def used(self) -> int:
        return self.cached + self.indexed + self.unsent

    def may_gather(self) -> bool:
        """Whether there is room for inline delivery."""
        return not self.tight and self.gathered < self._most_gathered

    def charge(self, entry: Cached, size: int) -> None:
        """Adds `size` bytes to an entry, new or not. This may evict others."""
        self._entries[entry] = self._entries.get(entry, 0) + size
        self.cached += size
        self.touch(entry)
        self._make_room()

    def touch(self, entry: Cached) -> None:
        self._entries.move_to_end(entry)
        self._unused.discard(entry)

    def refund(self, entry: Cached) -> None:
        self.cached -= self._entries.pop(entry, 0)
        self._unused.discard(entry)

    def unused(self) -> list[Cached]:
        """The entries that nobody has touched since the last call."""
        unused, self._unused = self._unused, set(self._entries)
        return [entry for entry in self._entries if entry in unused]

    def resize_index(self, index: Index, change: int) -> None:
        self.indexed += change
        if index.size:
            self._indexes[index] = None
        else:
            self._indexes.pop(index, None)
        while change > 0 and self.indexed > self.limit // 2:
            max(self._indexes, key=lambda index: index.size).shrink()
        self._make_room()

    def hold(self, frames: list[bytes]) -> None:
        """Counts frames that a full socket has not taken. A frame that many sockets share is counted once."""
        for frame in frames:
            holders = self._frames.get(id(frame), 0)
            self._frames[id(frame)] = holders + 1
            self.unsent += 0 if holders else len(frame)
        self.tight = self.unsent > self.limit // 4
        self._make_room()

    def let_go(self, frames: list[bytes]) -> None:
        for frame in frames:
            self._frames[id(frame)] -= 1
            if not self._frames[id(frame)]:
                del self._frames[id(frame)]
                self.unsent -= len(frame)
        self.tight = self.unsent > self.limit // 4

    def _make_room(self) -> None:
        """Evicts down to the limit. The cache may always have a quarter of the budget, and its newest entry."""
        room = max(self.limit - self.indexed - self.unsent, self.limit // 4)
        while self.cached > room and len(self._entries) > 1:
            entry = next(iter(self._entries))
            self.refund(entry)
            entry.evict()
