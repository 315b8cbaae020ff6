"""Payloads that carry their own number, so that a receiver can check what it gets."""

from typing import Any

_NUMBER = slice(18, 26)  # as the generator lays a payload out


def numbered(number: int, size: int) -> bytes:
    return (b"\x01%016x %08x " % (0, number)).ljust(size, b"x")


def number_of(payload: bytes) -> int:
    return int(payload[_NUMBER], 16)


def quote(number: int) -> dict[str, Any]:
    """About 100 bytes as JSON."""
    return {"n": number, "symbol": "AAPL", "bid": 187.21, "ask": 187.24, "size": 300, "venue": "XNAS", "firm": True}
