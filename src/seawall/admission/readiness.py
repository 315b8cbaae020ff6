"""What a server tells its load balancer: to drain, or a weight that rises after a start and falls under overload.

Overload never takes a server out, since its load would then bring down the next.
"""

from typing import Literal, NamedTuple

RAMP_SECONDS, EASE_SECONDS = 10.0, 2.0
FIRST_WEIGHT, OVERLOADED_WEIGHT = 0.1, 0.75
LONGEST_DRAIN = 10.0
CHECKS_TO_NOTICE = 3

State = Literal["starting", "ready", "overloaded", "draining", "cut-off"]


class Report(NamedTuple):
    state: State
    weight: int
    """In percent."""

    @property
    def ready(self) -> bool:
        return self.weight > 0

    def for_agent(self) -> bytes:
        """`ready` would also undo an operator's own drain, so it is said only at the start, to undo the last run's."""
        if self.state == "draining":
            return b"drain\n"
        if self.state == "cut-off":
            return b"down #cannot reach its engine\n"
        return b"up %b%d%%\n" % (b"ready " * (self.state == "starting"), self.weight)


class Readiness:
    def __init__(self) -> None:
        self.draining = False
        self._first_check: float | None = None
        self._last_check: dict[str, float] = {}
        self._gap: dict[str, float] = {}
        self._strain = self._reported_at = 0.0

    def report(self, checker: Literal["http", "agent"], now: float, overloaded: bool, cut_off: bool = False) -> Report:
        """The ramp begins at the first check, which is when the balancer first sends anything."""
        if self._first_check is None or now < self._first_check:
            self._first_check = self._reported_at = now
        if checker in self._last_check:
            self._gap[checker] = now - self._last_check[checker]
        self._last_check[checker] = now
        passed, self._reported_at = max(0.0, now - self._reported_at), now
        # It falls slowly and not far, or servers would pass their overload back and forth.
        self._strain += (overloaded - self._strain) * min(1.0, passed / (RAMP_SECONDS if overloaded else EASE_SECONDS))
        if self.draining or cut_off:
            return Report("draining" if self.draining else "cut-off", 0)
        ramp = min(1.0, (now - self._first_check) / RAMP_SECONDS)
        weight = (FIRST_WEIGHT + (1 - FIRST_WEIGHT) * ramp) * (1 - (1 - OVERLOADED_WEIGHT) * self._strain)
        return Report("starting" if ramp < 1 else "overloaded" if overloaded else "ready", round(100 * weight))

    def drain(self, now: float) -> float:
        """Returns how long to go on serving for the balancer to notice: 0 if none checks regularly."""
        self.draining = True
        gaps = {name: gap for name, gap in self._gap.items() if now - self._last_check[name] < 2 * gap + 1}
        if "agent" in gaps:
            return min(LONGEST_DRAIN, 1.5 * gaps["agent"] + 0.25)
        return min(LONGEST_DRAIN, (CHECKS_TO_NOTICE + 0.5) * gaps["http"]) if gaps else 0.0
