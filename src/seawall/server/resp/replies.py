"""Turns an engine's results into replies. A reply that may be large is a list of frames, which share the values."""

from collections.abc import Sequence
from typing import Any

import hiredis

from seawall.errors import Denied, Error, Full, Overloaded
from seawall.wire import failures, resp

Reply = bytes | list[bytes]

_CODES: dict[type[Error], str] = {Full: "OOM", Denied: "NOPERM"}
_COPY_BELOW = 256 * 1024
_pack: Any = hiredis.pack_command


def ok(result: object) -> bytes:
    return resp.OK


def failure(error: Error) -> bytes:
    if isinstance(error, Overloaded):
        return resp.error(failures.to_text(error))
    return resp.error(f"{_CODES.get(type(error), 'ERR')} {error}")


def values(found: Sequence[bytes | None], null: bytes, before: bytes = b"") -> Reply:
    """A bulk string or a null for each."""
    if sum(map(len, filter(None, found))) < _COPY_BELOW:
        if len(found) > 4 and all(found):
            packed: bytes = _pack(tuple(found))
            return before + packed.partition(b"\n")[2]
        return before + b"".join([null if v is None else b"$%d\r\n%b\r\n" % (len(v), v) for v in found])
    frames = [before]
    for value in found:
        frames += (null,) if value is None else (b"$%d\r\n" % len(value), value, b"\r\n")
    return frames


def array(found: Sequence[bytes | None], null: bytes, before: bytes = b"") -> Reply:
    return values(found, null, b"%b*%d\r\n" % (before, len(found)))
