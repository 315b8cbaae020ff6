"""The operator's limits on requests, for each address and for each token. Each node keeps its own counts."""

import math
from time import monotonic

from seawall.admission.rate.buckets import Buckets, caller_at
from seawall.admission.rate.rates import Rate
from seawall.node.monitoring.meter import RateLimited

PACE_STEP_S = 0.02
"""A caller that is being paced is let through this many seconds' worth of requests at a time."""


class RateLimits:
    """The rate limit for each address and the one for each token.

    Both use GCRA: each request adds to its caller's debt, which is measured in seconds and falls as time passes.
    """

    def __init__(self, address_rate: Rate | None, token_rate: Rate | None) -> None:
        rates = {"address": address_rate, "token": token_rate}
        self._limits = [(whose, rate, Buckets()) for whose, rate in rates.items() if rate]

    def take(self, address: str, token: str) -> None:
        """Counts one request against both limits. If either has no room, raises `RateLimited` and counts nothing."""
        now, callers = monotonic(), _callers(address, token)
        for whose, rate, buckets in self._limits:
            if (wait := buckets.debt(callers[whose], now) + rate.interval - rate.period) > 1e-7:
                raise RateLimited(f"this {whose} is limited to {rate}: nothing was done", wait + 0.001)
        for whose, rate, buckets in self._limits:
            buckets.take(callers[whose], rate.interval, math.inf, now)

    def reserve(self, address: str, wanted: int, token: str | None) -> tuple[int, float]:
        """Counts up to `wanted` pipelined requests, and at least one. It never refuses.

        Returns how many it counted, and the seconds that they must wait before they run. `token` is None for a caller
        that has not authenticated.
        """
        now, callers, wait = monotonic(), _callers(address, token or ""), 0.0
        has_token = token is not None
        count = wanted if has_token else 1  # this one may be an AUTH, whose token the next must count against
        limits = [limit for limit in self._limits if has_token or limit[0] != "token"]
        for whose, rate, buckets in limits:
            room = max(_paced_above(rate) - buckets.debt(callers[whose], now), min(PACE_STEP_S, rate.period / 4))
            count = min(count, max(1, int(room / rate.interval + 1e-3)))
        for whose, rate, buckets in limits:
            wait = max(wait, buckets.take(callers[whose], count * rate.interval, math.inf, now)[1] - _paced_above(rate))
        return count, wait if wait > 1e-6 else 0.0


def _paced_above(rate: Rate) -> float:
    """The debt, in seconds, above which `reserve` makes requests wait.

    It is only half of the burst. Otherwise a Redis pipeline would keep the debt at its ceiling, and the native and HTTP
    requests of the same caller, which are refused rather than delayed, would never get through.
    """
    return max(rate.interval, rate.period / 2)


def _callers(address: str, token: str) -> dict[str, str]:
    return {"address": caller_at(address.rpartition(":")[0]), "token": token}
