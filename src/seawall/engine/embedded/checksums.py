"""SQLite does not checksum its pages, so every row carries a CRC of its own."""

from zlib import crc32

import msgspec

_encode = msgspec.msgpack.Encoder().encode


def checksum(*columns: object) -> int:
    """Also an SQL function of this name."""
    return crc32(_encode(columns))


RECORD_INTACT = "header_crc IS checksum(log, last, count, offset, size, stamp, run)"
"""An SQL condition on a row of `records`. It leaves the body unread."""

ROW_CHECKSUMS = {
    "runs": "checksum(id, name)",
    "logs": "checksum(id, db, name, floor, offset, run)",
    "cursors": "checksum(log, name, number, claim, ttl, expires)",
}
"""What `crc` must equal, in the tables whose rows have no body."""
