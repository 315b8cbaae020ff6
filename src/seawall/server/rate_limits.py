"""The operator's limits on requests, for each address and for each token. Each node keeps its own counts."""

import math
from time import monotonic

from seawall.admission.rate.addresses import caller_at
from seawall.admission.rate.buckets import Buckets
from seawall.admission.rate.rates import Rate
from seawall.node.monitoring.meter import RateLimited

PACE_STEP_S = 0.02


class RateLimits:
    def __init__(self, address_rate: Rate | None, token_rate: Rate | None) -> None:
        rates = {"address": address_rate, "token": token_rate}
        self._limits = [(whose, rate, Buckets()) for whose, rate in rates.items() if rate]

    def __bool__(self) -> bool:
        return bool(self._limits)

    def take(self, address: str, token: str) -> None:
        """Counts one request, or raises `Overloaded` and counts nothing."""
        now, callers = monotonic(), _callers(address, token)
        for whose, rate, buckets in self._limits:
            if (wait := buckets.debt(callers[whose], now) + rate.interval - rate.period) > 1e-7:
                raise RateLimited(f"this {whose} is limited to {rate}: nothing was done", wait + 0.001)
        for whose, rate, buckets in self._limits:
            buckets.take(callers[whose], rate.interval, math.inf, now)

    def reserve(self, address: str, wanted: int, token: str | None) -> tuple[int, float]:
        """Counts some of the requests. Returns how many, and how long they must first wait."""
        now, callers, wait = monotonic(), _callers(address, token or ""), 0.0
        has_token = token is not None
        count = wanted if has_token else 1  # the next may be behind an AUTH
        limits = [limit for limit in self._limits if has_token or limit[0] != "token"]
        for whose, rate, buckets in limits:
            room = max(_paced_above(rate) - buckets.debt(callers[whose], now), min(PACE_STEP_S, rate.period / 4))
            count = min(count, max(1, int(room / rate.interval + 1e-3)))
        for whose, rate, buckets in limits:
            wait = max(wait, buckets.take(callers[whose], count * rate.interval, math.inf, now)[1] - _paced_above(rate))
        return count, wait if wait > 1e-6 else 0.0


def _paced_above(rate: Rate) -> float:
    """Half of the burst, or a pipeline would keep the debt at its ceiling and leave nothing for Python clients."""
    return max(rate.interval, rate.period / 2)


def _callers(address: str, token: str) -> dict[str, str]:
    return {"address": caller_at(address.rpartition(":")[0]), "token": token}
