"""What a server tells its load balancer: to drain, or a weight that rises after a start and falls under overload.

Overload never takes a server out, since its load would then bring down the next.
"""

import asyncio
from collections.abc import MutableSequence
from typing import Literal, NamedTuple, cast

import msgspec

from seawall.wire.web.responses import JSON, Response, content

RAMP_SECONDS, RECOVERY_SECONDS = 10.0, 2.0
FIRST_WEIGHT, OVERLOADED_WEIGHT = 0.1, 0.75
LONGEST_DRAIN_S = 10.0
CHECKS_TO_NOTICE = 3
"""How many HTTP checks must fail before a balancer is taken to have stopped sending."""
LONGEST_GAP_S = 31.0
"""Checks that are further apart than this are not from a balancer that checks regularly."""
SHARED_TIMES = 5

_FIRST, _PLACES = 0, {"http": (1, 2), "agent": (3, 4)}  # indexes into `times`: the first check; the last, and the gap

State = Literal["starting", "ready", "overloaded", "draining", "cut-off"]


class Report(NamedTuple):
    """The answer to one of a load balancer's checks."""

    state: State
    weight: int
    """The share of its usual load that the server wants, in percent."""

    @property
    def ready(self) -> bool:
        return self.weight > 0

    def for_http(self) -> Response:
        return content(JSON, msgspec.json.encode(self._asdict()), 200 if self.ready else 503)

    def for_agent(self) -> bytes:
        """The line for HAProxy's agent check.

        Draining is sent as a weight of 0%, which the next answer from any other worker replaces. HAProxy's own `drain`
        would last until somebody sent `ready`. That word also undoes an operator's drain, so it is sent only while
        starting.
        """
        if self.state == "draining":
            return b"0%\n"
        if self.state == "cut-off":
            return b"down #cannot reach its engine\n"
        return b"up %b%d%%\n" % (b"ready " * (self.state == "starting"), self.weight)


class Readiness:
    """Works out a server's weight, and from the rhythm of the checks how long it must drain before it stops."""

    def __init__(self, times: MutableSequence[float] | None = None) -> None:
        """Workers behind one port each see only some checks, so they share `times`: at first, `SHARED_TIMES` zeros."""
        self.draining = False
        self._times = [0.0] * SHARED_TIMES if times is None else times
        self._overload_share = self._reported_at = 0.0

    def report(self, checker: Literal["http", "agent"], now: float, overloaded: bool, cut_off: bool = False) -> Report:
        """Answers a check. The weight ramps up from the first check, since no traffic comes before that."""
        times, (last, gap) = self._times, _PLACES[checker]
        if not 0 < times[_FIRST] <= now:
            times[_FIRST] = now
        # The longest of the latest gaps, since two balancers may check one right after the other.
        since = now - times[last]
        times[gap] = max(since, 0.9 * times[gap]) if times[last] and 0 <= since < LONGEST_GAP_S else 0.0
        times[last] = now
        passed, self._reported_at = max(0.0, now - self._reported_at), now
        # The weight falls slowly and not far, or servers would pass their overload back and forth.
        self._overload_share += (overloaded - self._overload_share) * min(
            1.0, passed / (RAMP_SECONDS if overloaded else RECOVERY_SECONDS)
        )
        if self.draining or cut_off:
            return Report("draining" if self.draining else "cut-off", 0)
        ramp = min(1.0, (now - times[_FIRST]) / RAMP_SECONDS)
        weight = (FIRST_WEIGHT + (1 - FIRST_WEIGHT) * ramp) * (1 - (1 - OVERLOADED_WEIGHT) * self._overload_share)
        return Report("starting" if ramp < 1 else "overloaded" if overloaded else "ready", round(100 * weight))

    def drain(self, now: float) -> float:
        """Starts draining.

        Returns the seconds to keep serving until the balancer notices, or 0 if none checks regularly.
        """
        self.draining = True
        times = self._times
        gaps = {
            name: times[gap]
            for name, (last, gap) in _PLACES.items()
            if times[gap] and now - times[last] < 2 * times[gap] + 1
        }
        if "agent" in gaps:
            return min(LONGEST_DRAIN_S, 1.5 * gaps["agent"] + 0.25)
        return min(LONGEST_DRAIN_S, (CHECKS_TO_NOTICE + 0.5) * gaps["http"]) if gaps else 0.0


class OneLine(asyncio.Protocol):
    """The protocol of HAProxy's agent check: writes one line to whoever connects, and closes the connection."""

    def __init__(self, line: bytes) -> None:
        self._line = line

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        cast(asyncio.Transport, transport).write(self._line)
        transport.close()
