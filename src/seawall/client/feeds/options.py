"""What an application asks of a feed, checked, and written as a request."""

import math
from typing import get_args

from seawall.base.limits import MAX_LABEL_BYTES
from seawall.base.names import parse_position
from seawall.base.quantities import Duration, seconds
from seawall.client.codec import to_bytes
from seawall.client.connection.session import Arguments
from seawall.errors import Invalid
from seawall.events import Policy, Transport

MAX_MILLISECONDS = 2**53


class FeedOptions:
    """The arguments of `subscribe` or `watch`. Raises `Invalid` for a bad one."""

    def __init__(
        self,
        feed: bytes,
        is_map: bool,
        name: str | None,
        role: str | None,
        on_slow: Policy | None,
        max_lag: int | None,
        max_age: Duration | None,
        since: str | None,
        timeout: Duration | None,
        durable: str | None = None,
        transport: Transport = "tcp",
    ) -> None:
        if transport not in get_args(Transport):
            raise Invalid(f"transport={transport!r} is not one of {', '.join(get_args(Transport))}")
        if on_slow is not None and on_slow not in get_args(Policy):
            raise Invalid(f"on_slow={on_slow!r} is not a policy: choose one of {', '.join(get_args(Policy))}")
        if max_lag is not None and (type(max_lag) is not int or not 0 < max_lag < 2**63):
            raise Invalid(f"max_lag must be a positive number of events, not {max_lag!r}")
        if since is not None:
            parse_position(to_bytes(since, "since"))
        if durable == "":
            raise Invalid("durable must not be empty")
        self.feed, self.is_map, self.since, self.timeout = feed, is_map, since, timeout
        self.durable, self.transport = _label(durable, "durable"), transport
        self._fixed: dict[str, bytes | str | int | None] = {
            "name": _label(name, "name"),
            "role": _label(role, "role"),
            "durable": self.durable,
            "transport": transport,
            "on_slow": on_slow,
            "max_lag": max_lag,
            "max_age": milliseconds(max_age, "max_age"),
        }

    def command(self, since: str | None, claim: int, paused: bool) -> tuple[bytes, Arguments]:
        options = self._fixed | {"since": since, "claim": claim, "paused": int(paused)}
        words = [word for option, value in options.items() if value for word in (option, value)]
        return b"SW.WATCH" if self.is_map else b"SW.SUBSCRIBE", [self.feed, *words]


def milliseconds(duration: Duration | None, what: str) -> int:
    """The duration in milliseconds, rounded up. `None` gives 0, which means no limit."""
    if duration is None:
        return 0
    if (count := seconds(duration, what) * 1000) > MAX_MILLISECONDS:
        raise Invalid(f"{what} is too long: leave it out for no limit")
    return math.ceil(count)


def _label(text: str | None, what: str) -> bytes | None:
    return None if text is None else to_bytes(text, what, MAX_LABEL_BYTES)
