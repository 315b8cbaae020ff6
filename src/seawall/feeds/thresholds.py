"""When a receiver counts as slow."""

from msgspec import Struct


class Thresholds(Struct, frozen=True, kw_only=True):
    """A receiver is slow past any of these: its lag in seconds, events or bytes (`size`), or the time a send takes."""

    seconds: float = 1.0
    send_seconds: float = 0.5
    events: int = 1_000_000
    size: int = 64 * 1024 * 1024
