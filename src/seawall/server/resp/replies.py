"""Encodes an engine's results as RESP replies."""

from collections.abc import Sequence

from seawall.errors import Denied, Error, Full, Overloaded
from seawall.wire import resp
from seawall.wire.resp import failures

Reply = bytes | list[bytes]
"""One frame, or for a large reply a list of frames that refer to the values without copying them."""

_CODES: dict[type[Error], str] = {Full: "OOM", Denied: "NOPERM"}
_COPY_BELOW_BYTES = 256 * 1024
_LISTED = 1024
_HEADERS = [b"$%d\r\n" % length for length in range(_LISTED)]  # formatting one costs more than the rest of a reply


def ok(result: object) -> bytes:
    return resp.OK


def failure(error: Error) -> bytes:
    """The error reply for a Redis client, with Valkey's error code where there is one."""
    if isinstance(error, Overloaded):
        return resp.error(failures.to_text(error))
    return resp.error(f"{_CODES.get(type(error), 'ERR')} {error}")


def values(found: Sequence[bytes | None], null: bytes, before: bytes = b"") -> Reply:
    """Encodes each value as a bulk string, or as `null` if it is absent. `before` is put in front of them all."""
    frames, size = [before], 0
    for value in found:
        if value is None:
            frames.append(null)
        else:
            size += (length := len(value))
            frames += _HEADERS[length] if length < _LISTED else b"$%d\r\n" % length, value, b"\r\n"
    return b"".join(frames) if size < _COPY_BELOW_BYTES else frames


def array(found: Sequence[bytes | None], null: bytes, before: bytes = b"") -> Reply:
    """Like `values`, but with the header of an array."""
    return values(found, null, b"%b*%d\r\n" % (before, len(found)))
