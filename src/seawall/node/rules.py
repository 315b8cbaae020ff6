"""The operator's rules, and how they and a receiver's own wishes make its terms."""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct, structs

from seawall.errors import Denied
from seawall.events import Policy
from seawall.feeds.policies import POLICIES
from seawall.feeds.terms import Terms, Thresholds
from seawall.wire import glob
from seawall.wire.names import shown

Kind = Literal["topic", "map"]

DEFAULT_POLICY: dict[Kind, Policy] = {"topic": "spool", "map": "conflate"}


class Rule(Struct, frozen=True, kw_only=True):
    """Says, for the receivers that match its globs, whatever it does not leave as `None`."""

    feed: str = "*"
    name: str = "*"
    role: str = "*"
    kind: Kind | None = None

    on_slow: Policy | None = None
    max_lag: int | None = None
    max_age: float | None = None
    allow_block: bool | None = None
    slow_after: float | None = None
    slow_send: float | None = None
    slow_events: int | None = None
    slow_bytes: int | None = None


class Wish(Struct, frozen=True, kw_only=True):
    """What a receiver says of itself and asks for."""

    name: str = ""
    role: str = "client"
    on_slow: Policy | None = None
    max_lag: int = 0
    max_age: float = 0


class Rules:
    """For each thing that a rule can say, the first matching rule that says it decides."""

    def __init__(self, rules: Sequence[Rule], thresholds: Thresholds) -> None:
        self._rules = [
            (rule, [glob.matcher(_bytes(text)) for text in (rule.feed, rule.name, rule.role)]) for rule in rules
        ]
        self._thresholds = thresholds

    def terms(self, kind: Kind, feed: bytes, wish: Wish) -> Terms:
        said: dict[str, Any] = {}
        for rule, (feed_matches, name_matches, role_matches) in reversed(self._rules):
            named = name_matches(_bytes(wish.name)) and role_matches(_bytes(wish.role))
            if rule.kind in (None, kind) and named and feed_matches(feed):
                said |= {field: value for field, value in structs.asdict(rule).items() if value is not None}

        default: Policy = said.get("on_slow", DEFAULT_POLICY[kind])
        may_block = said.get("allow_block", default == "block")
        if default == "block" and not may_block:
            default = DEFAULT_POLICY[kind]
        policy = wish.on_slow or default
        if policy == "block" and not may_block:
            raise Denied(
                f"on_slow='block' lets a receiver hold up everyone who writes to {shown(feed)}, "
                "so it needs a rule with allow_block = true in the node's settings"
            )
        max_lag = wish.max_lag or said.get("max_lag") or POLICIES[policy].default_max_lag
        base = self._thresholds
        thresholds = Thresholds(
            seconds=said.get("slow_after", base.seconds),
            send_seconds=said.get("slow_send", base.send_seconds),
            events=max_lag if max_lag and policy in ("spool", "conflate") else said.get("slow_events", base.events),
            size=said.get("slow_bytes", base.size),
        )
        max_age = wish.max_age or said.get("max_age", 0)
        return Terms(policy=policy, max_lag=max_lag, max_age=max_age, thresholds=thresholds)


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
