"""Where in its period a job runs."""

from hashlib import sha256


def offset_of(name: bytes, period: float) -> float:
    """The same on every machine and in every release, and spread evenly over names."""
    return int.from_bytes(sha256(name).digest()[:6]) / 2**48 * period
