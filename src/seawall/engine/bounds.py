"""How much an engine may hold."""

from msgspec import Struct


class Bounds(Struct, frozen=True, kw_only=True):
    """Sizes are in bytes and ages in seconds. The node's settings describe each."""

    max_memory: int
    log_bytes: int
    history_bytes: int
    history_age: float
    spool_age: float
