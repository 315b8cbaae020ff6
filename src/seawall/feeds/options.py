"""A receiver's effective options: what it requested, after the operator's rules have been applied."""

# mypyc: compile

from typing import Final, final

from seawall.events import Policy
from seawall.feeds.policies import POLICIES, Spool
from seawall.feeds.thresholds import Thresholds


@final
class EffectiveOptions:
    """`max_lag` is in events and `max_age` in seconds. For both, 0 means no limit. Receivers share these objects."""

    __slots__ = ("decider", "max_age", "max_lag", "policy", "thresholds")

    def __init__(
        self, policy: Policy, max_lag: int = 0, max_age: float = 0.0, thresholds: Thresholds | None = None
    ) -> None:
        self.policy: Final = policy
        self.max_lag: Final = max_lag
        self.max_age: Final = max_age
        self.thresholds: Final = thresholds or Thresholds()
        self.decider: Final[Spool] = POLICIES[policy](max_lag)
        """What applies the policy."""
