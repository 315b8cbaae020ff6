"""The node's pattern subscriptions, and the stamp in each partition from which each must get messages."""

from collections.abc import Sequence

from seawall.base.glob_index import GlobIndex
from seawall.engine.valkey.partitions import PARTITIONS, Partition


class Patterns:
    """The patterns that are wanted and those that are in force. It is truthy while any is in force."""

    def __init__(self) -> None:
        self.wanted: set[bytes] = set()
        """The patterns that were asked for.

        Each comes into force once every partition knows that this node has patterns.
        """
        self.polled = [0] * PARTITIONS
        """For each partition, the stamp up to which polls have found its changes."""
        self._in_force: dict[bytes, Sequence[int]] = {}  # and since which stamp, in each partition
        self._index = GlobIndex()

    def __bool__(self) -> bool:
        return bool(self._in_force)

    def ask_for(self, patterns: Sequence[bytes], dropped: Sequence[bytes]) -> None:
        for pattern in dropped:
            self.wanted.discard(pattern)
            self._in_force.pop(pattern, None)
            self._index.discard(pattern)
        self.wanted.update(patterns)

    def put_in_force(self, patterns: Sequence[bytes], stamps: Sequence[int]) -> None:
        for pattern in patterns:
            if pattern in self.wanted:
                self._in_force.setdefault(pattern, stamps)
                self._index.add(pattern)

    def match(self, topic: bytes) -> bool:
        return bool(self._index.matching(topic))

    def start(self, topic: bytes, partition: Partition) -> int:
        """The stamp after which a matching topic's messages must still be read. 0 if no pattern matches it."""
        stamps = [self._in_force[pattern][partition.index] for pattern in self._index.matching(topic)]
        return max(min(stamps), self.polled[partition.index]) if stamps else 0
