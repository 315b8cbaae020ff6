"""A receiver's effective options: what it requested, after the operator's rules have been applied."""

from msgspec import Struct

from seawall.events import Policy


class Thresholds(Struct, frozen=True, kw_only=True):
    """A receiver is slow past any of these: its lag in seconds, events or bytes (`size`), or the time a send takes."""

    seconds: float = 1.0
    send_seconds: float = 0.5
    events: int = 1_000_000
    size: int = 64 * 1024 * 1024


class EffectiveOptions(Struct, frozen=True, kw_only=True):
    """`max_lag` is in events and `max_age` in seconds. For both, 0 means no limit."""

    policy: Policy
    max_lag: int = 0
    max_age: float = 0
    thresholds: Thresholds = Thresholds()
