"""Finds a topic's log by its name."""

# mypyc: compile

from typing import Final, final

from mypy_extensions import i64

from seawall.engine.contract.declarations import Op
from seawall.engine.contract.operations import Once, Publish
from seawall.engine.embedded.index import NO_SLOT, Index
from seawall.engine.embedded.log import Log

CACHED_TOPICS: Final = 4096
"""With fewer topics than this, they are likely to be in the processor's cache already."""


@final
class Topics(Index):
    """An index of the topics among `slots`, which holds every log."""

    __slots__ = ("_slots",)

    def __init__(self, slots: list[Log | None]) -> None:
        super().__init__()
        self._slots = slots

    def holds(self, slot: i64, key: bytes) -> bool:
        log = self._slots[slot]
        return log is not None and log.name == key

    def get(self, name: bytes) -> Log | None:
        slot = self.find(name)
        return None if slot == NO_SLOT else self._slots[slot]

    def prefetch(self, batch: list[Op]) -> i64:
        """Brings the topics of a batch's publishes into the processor's cache, if there are too many to stay there.

        Cache misses are most of what a publish to such a topic costs, and they overlap only in short loops. The result
        means nothing. It keeps the compiler from removing the reads.
        """
        total: i64 = 0
        if len(batch) < 2 or len(self._slots) < CACHED_TOPICS:
            return total
        names: list[bytes] = []
        for op in batch:
            write = op.op if isinstance(op, Once) else op
            if isinstance(write, Publish):
                names.append(write.topic)
        followers: list[object] = []
        for log in [self._slots[slot] for slot in self.guess(names) if slot != NO_SLOT]:
            if log is not None:
                total ^= log.head ^ log.pin ^ len(log.name)
                followers.append(log.follower)
        return total + len(followers)
