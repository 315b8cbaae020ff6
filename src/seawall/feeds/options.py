"""What a receiver asked for, once the operator's rules have had their say."""

from msgspec import Struct

from seawall.events import Policy


class Thresholds(Struct, frozen=True, kw_only=True):
    """Past any of these a receiver is slow."""

    seconds: float = 1.0
    send_seconds: float = 0.5
    events: int = 1_000_000
    size: int = 64 * 1024 * 1024


class EffectiveOptions(Struct, frozen=True, kw_only=True):
    """`max_lag` is in events and `max_age` in seconds; 0 is none."""

    policy: Policy
    max_lag: int = 0
    max_age: float = 0
    thresholds: Thresholds = Thresholds()
