"""Converts between the entries of a log in Valkey and the records of the engine contract."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import msgspec
from msgspec import Struct

from seawall.base.records import Record, weight, weights
from seawall.engine.valkey.net.connection import Argument

ENTRY_BYTES = 384 * 1024

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(list[bytes | None]).decode


class Entry(Struct, array_like=True, gc=False):
    """One stream entry: the `count` events after number `after`. With no `body`, it only says that they exist."""

    after: int
    count: int
    offset: int
    size: int
    stamp: int
    body: bytes | None


class Report(Struct, gc=False):
    """A log's extent in one partition. `birth` is the stamp that tells it from earlier logs of the same name."""

    name: bytes
    birth: int
    start: int
    start_offset: int
    head: int
    head_offset: int


def epoch_of(birth: int, era: int) -> bytes:
    return b"%x.%x" % (birth, era)


def read_epoch(epoch: bytes) -> tuple[int, int] | None:
    try:
        birth, era = epoch.split(b".")
        return int(birth, 16), int(era, 16)
    except ValueError:
        return None


def bodies(keys: list[bytes | None] | None, messages: list[bytes]) -> tuple[list[Argument], int]:
    """Splits messages into entries. Returns each one's count, size and body as flat arguments, and the total size."""
    size = weight(keys or [], messages)
    if size <= ENTRY_BYTES:
        return [len(messages), size, _body(keys, messages)], size
    arguments: list[Argument] = []
    start = taken = 0
    for stop, total in enumerate(accumulate(weights(keys or [b""] * len(messages), messages)), 1):
        if total - taken >= ENTRY_BYTES or stop == len(messages):
            arguments += stop - start, total - taken, _body(keys and keys[start:stop], messages[start:stop])
            start, taken = stop, total
    return arguments, size


def _body(keys: Sequence[bytes | None] | None, values: list[bytes]) -> bytes:
    """Encodes keys and values as a MessagePack array without its header, so that the script can join bodies."""
    flat: list[Any] = [None] * (2 * len(values))
    flat[1::2] = values
    if keys:
        flat[::2] = keys
    return _encode(flat)[1 if len(flat) < 16 else 3 if len(flat) < 65_536 else 5 :]


def extend(record: Record, entry: Entry, stamp: int) -> None:
    """Appends an entry's events to the record, each with this stamp."""
    assert entry.body is not None
    flat = _decode(b"\xdd" + (2 * entry.count).to_bytes(4) + entry.body)
    record.size += entry.size
    record.stamps += [stamp] * entry.count
    record.keys += flat[::2]
    record.values += flat[1::2]
