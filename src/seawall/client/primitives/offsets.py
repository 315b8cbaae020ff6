"""Spreads jobs over their period, so that they do not all run on the hour."""

from hashlib import sha256


def offset_of(name: bytes, period: float) -> float:
    """A job's offset into its period, in the same unit. It is the same on every machine and in every release."""
    return int.from_bytes(sha256(name).digest()[:6]) / 2**48 * period
