"""Values as JSON, and names and keys as bytes. A value is stored only if it would come back equal."""

import reprlib
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import msgspec

from seawall.errors import DecodeError, Invalid
from seawall.wire.limits import MAX_KEY, MAX_VALUE
from seawall.wire.names import shown
from seawall.wire.quantities import format_size

UNDECODABLE = (ValueError, msgspec.DecodeError, RecursionError)

_to_json = msgspec.json.Encoder().encode


class Codec:
    __slots__ = ("_type", "parse")

    def __init__(self, type: Any) -> None:
        self._type = type
        self.parse: Callable[[bytes], Any]
        """Raises one of `UNDECODABLE`."""
        try:
            self.parse = bytes if type is bytes else msgspec.json.Decoder(type).decode
        except TypeError as error:
            raise Invalid(f"type={type!r} cannot be read from JSON: {error}") from None

    def encode(self, value: Any) -> bytes:
        raw = self._passed_through(value) if self._type is bytes else self._as_json(value)
        if len(raw) > MAX_VALUE:
            raise Invalid(f"a value may have {format_size(MAX_VALUE)}, and this one has {len(raw):,} bytes")
        return raw

    def decode(self, raw: bytes, key: str) -> Any:
        try:
            return self.parse(raw)
        except UNDECODABLE as error:
            raise DecodeError(
                f"the value of {shown(key)} does not decode ({error}); type=bytes reads it", raw
            ) from None

    def _passed_through(self, value: Any) -> bytes:
        if not isinstance(value, bytes | bytearray | memoryview):
            raise Invalid(f"with type=bytes a value must be bytes, not {type(value).__name__}")
        return bytes(value)

    def _as_json(self, value: Any) -> bytes:
        try:
            raw = _to_json(value)
            back = self.parse(raw)
            # A class may have no equality of its own, and a dict may stand for a struct.
            if back == value or (self._type is not Any and msgspec.to_builtins(back) == msgspec.to_builtins(value)):
                return raw
        except (TypeError, OverflowError, msgspec.EncodeError, *UNDECODABLE) as error:
            raise Invalid(f"this {type(value).__name__} cannot be stored as JSON: {error}") from None
        raise Invalid(
            f"JSON would change this value: {reprlib.repr(value)} would come back as {reprlib.repr(back)}. "
            "Use finite numbers, text, lists and dicts with text keys, or name the value's type with type="
        )


codec_for = lru_cache(maxsize=1024)(Codec)


def to_bytes(text: str, what: str, limit: int = MAX_KEY) -> bytes:
    """Bytes that are not UTF-8, as a Redis client may write, are read as surrogates and written back the same."""
    if not isinstance(text, str):
        raise Invalid(f"{what} must be a str, not {type(text).__name__}")
    try:
        raw = text.encode(errors="surrogateescape")
    except UnicodeError:
        raise Invalid(f"{what} {shown(text)} is not valid Unicode") from None
    if len(raw) > limit:
        raise Invalid(f"{what} may have {limit:,} bytes, and this one has {len(raw):,}")
    return raw


def to_text(raw: bytes) -> str:
    return raw.decode(errors="surrogateescape")
