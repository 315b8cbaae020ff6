"""Packs messages into pieces that fit a datagram, and unpacks them. A body is MessagePack: `[stamps, keys, values]`."""

from bisect import bisect_right
from itertools import accumulate

import msgspec

from seawall.base.limits import MAX_KEY_BYTES, MAX_VALUE_BYTES
from seawall.wire.udp.packets import DATA_HEADER, FIRST, LAST, MIDDLE, WHOLE, Piece

Columns = tuple[list[int], list[bytes | None], list[bytes]]

_PER_BODY, _PER_MESSAGE, _PER_KEY = 10, 13, 2  # the most that MessagePack adds, below 64 KiB
MAX_BODY_BYTES = MAX_VALUE_BYTES + MAX_KEY_BYTES + 64

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Columns).decode


def pack(after: int, columns: Columns, packet_size: int) -> list[Piece]:
    """Packs the messages that follow number `after`.

    A message that fits in a packet is never split, so losing a piece loses only the messages in it.
    """
    (stamps, keys, values), room = columns, packet_size - DATA_HEADER
    sizes = [
        len(value) + _PER_MESSAGE + (0 if key is None else len(key) + _PER_KEY)
        for key, value in zip(keys, values, strict=True)
    ]
    ends = list(accumulate(sizes, initial=0))
    pieces, start = [], 0
    while start < len(values):
        stop = max(start + 1, bisect_right(ends, ends[start] + room - _PER_BODY, start) - 1)
        body = _encode((stamps[start:stop], keys[start:stop], values[start:stop]))
        if len(body) <= room:
            pieces.append(Piece(WHOLE, after + start, body))
        else:
            parts = [Piece(MIDDLE, after + start, body[at : at + room]) for at in range(0, len(body), room)]
            parts[0].part, parts[-1].part = FIRST, LAST
            pieces += parts
        start = stop
    return pieces


def unpack(body: bytes | bytearray) -> Columns | None:
    try:
        stamps, keys, values = columns = _decode(body)
    except msgspec.DecodeError:
        return None
    return columns if len(stamps) == len(keys) == len(values) else None
