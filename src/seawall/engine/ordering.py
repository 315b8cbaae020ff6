"""Keeps one client's writes to a map or topic in order when it sends some of them again.

A refused write leaves no receipt, and may never have reached the engine. If the refusal is lost with the connection,
the client sends that write again, perhaps after its later writes have been applied. So each engine stores, with the
receipts, the client's latest applied request for each map and topic, and refuses an earlier one that has no receipt.

The order is kept for each map and topic, and not for the whole client, because a write that waits for a `block`
receiver is rightly passed by writes to other logs.
"""

# mypyc: compile

from collections.abc import Sequence
from zlib import crc32

from seawall.base.limits import DATABASES
from seawall.base.names import map_of, prefix_of
from seawall.engine import contract as ops

UNORDERED = 0
"""The order key of a write that may pass others, such as the renewal of a lease, or one to several maps."""


def order_key(op: ops.Op) -> int:
    """A 32-bit hash of the map or topic that an operation writes to. It is stored, so it must not change.

    If two names collide, the only harm is that a write to one is refused after a later write to the other.
    """
    if not op.traits.ordered:
        return UNORDERED
    if op.traits.on == "keys":
        return crc32(map_of(op.keys[0]), op.db + 1) if len(op.keys) == 1 or _in_one_map(op.keys) else UNORDERED
    return crc32(op.subject or b"", DATABASES + 1)


def _in_one_map(keys: Sequence[bytes]) -> bool:
    if not keys:
        return False
    if prefix := prefix_of(map_of(keys[0])):
        return min(keys).startswith(prefix) and max(keys).startswith(prefix)  # so does every key between those two
    return not any(map(map_of, keys))
