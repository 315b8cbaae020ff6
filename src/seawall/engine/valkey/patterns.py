"""The node's patterns, and from which stamp each is owed a partition's messages."""

from collections.abc import Sequence

from seawall.engine.valkey.partitions import PARTITIONS, Partition
from seawall.wire import glob


class Patterns:
    def __init__(self) -> None:
        self.wanted: Sequence[bytes] = ()
        """As last asked for. Each is in force once every partition knows that this node has patterns."""
        self.polled = [0] * PARTITIONS
        """The stamps up to which each partition's changes have been found."""
        self._in_force: dict[bytes, tuple[glob.Matcher, Sequence[int]]] = {}

    def __bool__(self) -> bool:
        return bool(self._in_force)

    def ask_for(self, patterns: Sequence[bytes]) -> None:
        self.wanted = patterns
        self._in_force = {pattern: self._in_force[pattern] for pattern in self._in_force.keys() & patterns}

    def put_in_force(self, patterns: Sequence[bytes], stamps: Sequence[int]) -> None:
        for pattern in set(patterns).intersection(self.wanted) - self._in_force.keys():
            self._in_force[pattern] = glob.matcher(pattern), stamps

    def match(self, topic: bytes) -> bool:
        return any(matches(topic) for matches, _ in self._in_force.values())

    def start(self, topic: bytes, partition: Partition) -> int:
        """The stamp after which the topic's messages are owed and have not been found, or 0 if none are owed."""
        stamps = [stamps[partition.index] for matches, stamps in self._in_force.values() if matches(topic)]
        return max(min(stamps), self.polled[partition.index]) if stamps else 0
