"""Encodes RESP values."""

from collections.abc import Mapping, Sequence

OK = b"+OK\r\n"
NULL = {2: b"$-1\r\n", 3: b"_\r\n"}

Value = bytes | str | int | Sequence["Value"] | Mapping[str, "Value"] | None


def bulk(value: bytes) -> bytes:
    return b"$%d\r\n%b\r\n" % (len(value), value)


def integer(value: int) -> bytes:
    return b":%d\r\n" % value


def error(text: str) -> bytes:
    """An error reply. `text` starts with the error's code. Line breaks become spaces, or they would end the reply."""
    return b"-%b\r\n" % text.replace("\r", " ").replace("\n", " ").encode(errors="surrogateescape")


def encode(value: Value, version: int = 3) -> bytes:
    if isinstance(value, bytes):
        return bulk(value)
    if isinstance(value, int):
        return integer(value)
    if isinstance(value, str):
        return bulk(value.encode(errors="surrogateescape"))
    if value is None:
        return NULL[version]
    if isinstance(value, Mapping):
        header = b"%%%d\r\n" % len(value) if version == 3 else b"*%d\r\n" % (2 * len(value))
        return header + b"".join([encode(name) + encode(item, version) for name, item in value.items()])
    return b"*%d\r\n" % len(value) + b"".join([encode(item, version) for item in value])


def push(*items: Value, version: int = 3) -> bytes:
    """A message that answers no request: a push in RESP3, and a plain array in RESP2."""
    return (b">" if version == 3 else b"*") + encode(items, version)[1:]
