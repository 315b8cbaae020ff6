"""The packets that datagrams carry, before they are sealed: their layouts, encoders and parser."""

from collections.abc import Iterable
from struct import Struct as Layout
from zlib import crc32

from msgspec import Struct

WHOLE, FIRST, MIDDLE, LAST, _BEAT, _CHALLENGE, _HELLO, _NAK = range(8)

COOKIE_BYTES = 16
NO_COOKIE = bytes(COOKIE_BYTES)
MAX_RANGES = 40
MAX_ASKED = 512
"""The most pieces that one NAK asks for."""

_DATA = Layout("!BQIQQ")
_BEAT_LAYOUT = Layout("!BQIQQQ")
_CHALLENGE_LAYOUT = Layout(f"!B?{COOKIE_BYTES}s")
_HELLO_LAYOUT = Layout(f"!B{COOKIE_BYTES}s{COOKIE_BYTES}s")
_RANGE = Layout("!QH")
DATA_HEADER = _DATA.size


class Piece(Struct, gc=False):
    """One datagram's payload: whole messages, or a fragment of one. The first message has the number `after + 1`."""

    part: int
    after: int
    body: bytes


class Data(Struct, gc=False):
    """A piece with its sequence number `seq`.

    `stamp` is the node's clock in microseconds, and `epoch` an `epoch_tag`.
    """

    stamp: int
    epoch: int
    seq: int
    piece: Piece


class Beat(Struct):
    """A heartbeat. The pieces below `seq` were sent, and cover the messages up to `after`.

    Those below `oldest` can no longer be repaired.
    """

    stamp: int
    epoch: int
    seq: int
    after: int
    oldest: int


class Challenge(Struct):
    """A cookie for the receiver to echo. `by_group` is whether it was sent to the multicast group."""

    by_group: bool
    cookie: bytes


class Hello(Struct):
    """The cookies that a receiver has heard.

    It is larger than a challenge, so a node cannot be used to amplify traffic.
    """

    cookie: bytes
    group_cookie: bytes


class Nak(Struct):
    """A request to send these pieces again."""

    ranges: list[range]


Packet = Data | Beat | Challenge | Hello | Nak


def epoch_tag(epoch: bytes) -> int:
    """The 32-bit tag by which a datagram names its epoch, since it may arrive before the connection announces that."""
    return crc32(epoch)


def data(stamp: int, epoch: int, seq: int, piece: Piece) -> bytes:
    return _DATA.pack(piece.part, stamp, epoch, seq, piece.after) + piece.body


def beat(stamp: int, epoch: int, seq: int, after: int, oldest: int) -> bytes:
    return _BEAT_LAYOUT.pack(_BEAT, stamp, epoch, seq, after, oldest)


def challenge(by_group: bool, cookie: bytes) -> bytes:
    return _CHALLENGE_LAYOUT.pack(_CHALLENGE, by_group, cookie)


def hello(cookie: bytes, group_cookie: bytes) -> bytes:
    return _HELLO_LAYOUT.pack(_HELLO, cookie, group_cookie)


def nak(ranges: Iterable[range]) -> bytes:
    return bytes([_NAK]) + b"".join([_RANGE.pack(each.start, len(each)) for each in ranges])


def parse(packet: bytes) -> Packet | None:
    """`None` for anything that is not a packet within the limits."""
    kind, size = packet[0] if packet else -1, len(packet)
    if WHOLE <= kind <= LAST and size > DATA_HEADER:
        _, stamp, epoch, seq, after = _DATA.unpack_from(packet)
        return Data(stamp, epoch, seq, Piece(kind, after, packet[DATA_HEADER:]))
    if kind == _BEAT and size == _BEAT_LAYOUT.size:
        return Beat(*_BEAT_LAYOUT.unpack(packet)[1:])
    if kind == _CHALLENGE and size == _CHALLENGE_LAYOUT.size:
        return Challenge(*_CHALLENGE_LAYOUT.unpack(packet)[1:])
    if kind == _HELLO and size == _HELLO_LAYOUT.size:
        return Hello(*_HELLO_LAYOUT.unpack(packet)[1:])
    if kind == _NAK and size % _RANGE.size == 1 and size // _RANGE.size <= MAX_RANGES:
        ranges = [range(start, start + count) for start, count in _RANGE.iter_unpack(packet[1:])]
        return Nak(ranges) if sum(map(len, ranges)) <= MAX_ASKED else None
    return None
