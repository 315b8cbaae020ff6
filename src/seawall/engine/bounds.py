"""How much an engine may hold. Sizes are in bytes and ages in seconds. The node's settings describe each."""

from msgspec import Struct

from seawall.base.limits import MIB


class LogBounds(Struct, frozen=True, kw_only=True):
    log_bytes: int = 4096 * MIB
    history_bytes: int = 256 * MIB
    history_age: float = 3600
    spool_age: float = 3600


class Bounds(LogBounds, frozen=True, kw_only=True):
    """The embedded engine's bounds. The Valkey engine takes its memory limit from Valkey."""

    max_memory: int
