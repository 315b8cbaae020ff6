"""The fixed partitions that keys and topics hash to, and what a node knows of each."""

from binascii import crc_hqx
from itertools import count
from zlib import crc32

from seawall.engine.contract import TOPICS, LogId
from seawall.engine.valkey.freshness import LeastVersion
from seawall.engine.valkey.shards.shard import Shard

PARTITIONS = 64
SLOTS = 16384
NEVER = 2**53


def partition_of(name: bytes) -> int:
    """Of a Redis key, or of a topic's or map's name."""
    return crc32(name) % PARTITIONS


def slot_of(tag: bytes) -> int:
    return crc_hqx(tag, 0) % SLOTS


def log_name(log: LogId) -> bytes:
    return b"t:" + log[1] if log[0] == TOPICS else b"%d:%b" % log


def _tag(index: int) -> bytes:
    """Partition n has a slot near the middle of the nth stretch of slots, so even shards get even shares."""
    width = SLOTS // PARTITIONS
    tags = (b"%d.%d" % (index, n) for n in count())
    return next(tag for tag in tags if abs(slot_of(tag) - index * width - width // 2) < width // 8)


class Partition:
    def __init__(self, index: int, prefix: str) -> None:
        tag = _tag(index)
        self.index = index
        self.slot = slot_of(tag)
        self.prefix = b"%b:{%b}:" % (prefix.encode(), tag)
        self.shard: Shard | None = None
        self.requests = 0
        """The last number that this node gave to a step here."""
        self.refusal = ""
        """Why Valkey refused the last call, if it did."""
        self.least_version = LeastVersion()

        # As of Valkey's last reply. Stamps are on the clock of the partition's primary.
        self.confirmed = 0
        """A stamp up to which nothing can be undone by a single fault."""
        self.era = 0
        self.skew = 0
        """How far that clock is ahead of the node's."""
        self.due = NEVER
        self.overdue = 0
        """For how many microseconds its oldest cleanup task had been due."""
        self.log_bytes = 0
        self.pattern_nodes = 0
