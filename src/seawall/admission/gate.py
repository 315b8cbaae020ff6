"""Decides which requests go in, wait or are refused. It is handed the time, and its driver does the waking.

Routes of about the same speed share a lane, which has one limit and one queue. So routes that compete for one resource
are limited together, and a slow route cannot take the places of a quick one.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from seawall.admission.limit import Limit, Probe
from seawall.admission.queue import INTERVAL, Queue

MAX_LANES = 6
"""For critical routes, and again for the rest."""

APART, ALIKE = 4.0, 2.0
SCOUTS = 8
QUICKEST = 0.002
UNKNOWN_COST = 0.005
MAX_PRESSURE = 10.0


class Route:
    __slots__ = ("began", "cost", "critical", "held", "in_flight", "lane", "latency", "samples", "sorted_at")

    def __init__(self, critical: bool = False) -> None:
        self.critical = critical
        self.lane: Lane | None = None
        self.in_flight = self.samples = 0
        self.held = False
        self.began = 0.0
        """The sum of the times at which those in flight began."""
        self.latency = self.sorted_at = 0.0
        self.cost = UNKNOWN_COST
        """For how long the start of one of its requests holds the event loop."""


class Permit:
    __slots__ = ("began", "probe", "route")

    def __init__(self, route: Route, began: float, probe: Probe | None) -> None:
        self.route, self.began, self.probe = route, began, probe


class Waiter:
    __slots__ = ("answer", "background", "gone", "route", "since")

    answer: Any
    """The driver's."""

    def __init__(self, route: Route, since: float, background: bool = False) -> None:
        self.route, self.since, self.background, self.gone = route, since, background, False


class Lane:
    def __init__(self, latency: float) -> None:
        self.limit = Limit()
        self.queue: Queue[Waiter] = Queue()
        self.latency = latency
        """Of the routes that take most of its time."""
        self.began = 0.0

    @property
    def full(self) -> bool:
        return self.limit.in_flight >= self.limit.value

    def mean_age(self, now: float) -> float:
        return now - self.began / self.limit.in_flight if self.limit.in_flight else 0.0

    def pace(self, route: Route, now: float) -> float:
        """About how long its requests take, counting those of other routes that have yet to end."""
        count, began = self.limit.in_flight, self.began
        if route.lane is self:
            count, began = count - route.in_flight, began - route.began
        return max(self.latency, QUICKEST, now - began / count if count else 0)


class Gate:
    def __init__(self) -> None:
        self.in_flight = self.admitted = self.refused = 0
        self.pressure = 1.0
        """About how many times more is offered than is served, up to `MAX_PRESSURE`."""
        self._refused_at = self._weighed_at = -math.inf
        self._weighed = 0, 0
        self._critical: list[Lane] = []
        self._usual: list[Lane] = []
        self._scouting: set[Route] = set()
        self._scouts: dict[Route, Waiter] = {}  # let past a full lane, to find out whether their routes belong there

    @property
    def lanes(self) -> list[Lane]:
        return self._critical + self._usual

    @property
    def waiting(self) -> int:
        return sum(len(lane.queue) for lane in self.lanes)

    def overloaded(self, now: float) -> bool:
        return 0 <= now - self._refused_at < INTERVAL

    def enter(self, route: Route, now: float) -> Permit | None:
        """A permit if there is room and nobody waits."""
        lane = route.lane or self._home(route)
        if lane.full or lane.queue:
            return None
        lane.queue.unhindered += 1
        return self.force(route, now)

    def force(self, route: Route, now: float) -> Permit:
        """A permit whatever the limit."""
        lane = route.lane
        assert lane
        self.in_flight += 1
        self.admitted += 1
        route.in_flight += 1
        route.began += now
        lane.began += now
        return Permit(route, now, lane.limit.began(now))

    def postpone(self, permit: Permit, now: float) -> None:
        """The request starts only now. Its wait behind those admitted with it is not its response time."""
        route, delay = permit.route, now - permit.began
        assert route.lane
        permit.began = now
        route.began += delay
        route.lane.began += delay
        if permit.probe:
            permit.probe.open_began += delay

    def wait(self, waiter: Waiter) -> Lane:
        route, now = waiter.route, waiter.since
        lane = route.lane or self._home(route)
        lane.limit.pressed |= lane.full
        route.held = True
        lane.queue.add(waiter)
        if lane.full and not route.in_flight and route.latency * APART < lane.pace(route, now):
            self._scouts.setdefault(route, waiter)
        return lane

    def leave(self, permit: Permit, now: float, telling: bool = True) -> None:
        route, lane = permit.route, permit.route.lane
        assert lane
        self.in_flight -= 1
        route.in_flight -= 1
        self._scouting.discard(route)
        lane.limit.ended(now, permit.began, permit.probe, telling)
        route.began = route.began - permit.began if route.in_flight else 0.0
        lane.began = lane.began - permit.began if lane.limit.in_flight else 0.0
        if telling:
            seconds = max(now - permit.began, QUICKEST)
            route.samples += 1
            route.latency += (seconds - route.latency) / min(route.samples, 10)
            lane.latency += (route.latency - lane.latency) * route.latency / (route.latency + 4 * lane.latency)
            if route.held or not 0 <= now - route.sorted_at < 0.1:
                route.held = False
                self._sort(route, lane, seconds, now)

    def admit(self, now: float, budget: float = math.inf) -> Iterator[tuple[Waiter, Permit]]:
        """From each lane, the waiters that it has room for, until starting them would hold the loop for `budget`."""
        scouts, self._scouts = self._scouts, {}
        for route, scout in scouts.items():
            if not (scout.gone or route.in_flight) and len(self._scouting) < SCOUTS:
                self._scouting.add(route)
                scout.gone = True
                yield scout, self.force(route, now)
        for lanes in (self._critical, self._usual):
            behind = False
            for lane in lanes:
                left = budget
                while left > 0 and not lane.full and (waiter := lane.queue.pop()):
                    left, waiter.gone = left - waiter.route.cost, True
                    yield waiter, self.force(waiter.route, now)
                if lane.queue:
                    lane.limit.pressed |= lane.full
                    behind |= left <= 0
            if behind:
                return

    def refuse(self, now: float) -> Iterator[Waiter]:
        if not 0 <= now - self._weighed_at < INTERVAL:
            admitted, refused = self.admitted - self._weighed[0], self.refused - self._weighed[1]
            self.pressure = min(MAX_PRESSURE, 1 + refused / (admitted or 1))
            self._weighed, self._weighed_at = (self.admitted, self.refused), now
        for lane in self.lanes:
            for waiter in lane.queue.refuse(now, lane.limit.baseline or min(2 * lane.mean_age(now), INTERVAL)):
                self.refused, self._refused_at, waiter.gone = self.refused + 1, now, True
                yield waiter

    def _home(self, route: Route) -> Lane:
        """A route that is not yet known starts among the slowest, where it can do least harm."""
        lanes = self._critical if route.critical else self._usual
        if not lanes:
            lanes.append(Lane(0))
        route.lane = max(lanes, key=lambda lane: lane.latency)
        return route.lane

    def _sort(self, route: Route, lane: Lane, seconds: float, now: float) -> None:
        """It moves only on the word of a request that has just ended, since a shared resource slows all alike."""
        route.sorted_at = now
        lanes = self._critical if route.critical else self._usual

        def distance(other: Lane, latency: float = route.latency) -> float:
            ratio = latency / other.pace(route, now)
            return max(ratio, 1 / ratio)

        better = next((each for each in lanes if distance(each) < ALIKE), None)
        pace = lane.pace(route, now)
        if max(route.latency, seconds) * APART < pace or min(route.latency, seconds) > APART * pace:
            if not better and len(lanes) < MAX_LANES:
                lanes.append(Lane(route.latency))
            better = better or min(lanes, key=distance)
        elif better and lanes.index(better) > lanes.index(lane):
            return
        if better and better is not lane:
            if max(lane.limit.baseline, route.latency) * APART < pace:
                lane.limit.forget()  # its baseline was this route's
            for each, sign in ((lane, -1), (better, 1)):
                each.limit.count(now, sign * route.in_flight)
                each.began += sign * route.began
            route.lane = better
            lane.queue.move(lambda waiter: waiter.route is route, better.queue)
