"""Routes, and the latency classes that they share: each latency class is one limit and one queue, for routes of about
the same speed.

So routes that compete for one resource are limited together, and a slow route cannot take the places of a quick one.
"""

from __future__ import annotations

from collections import OrderedDict, deque
from typing import Any, Literal

from seawall.admission.concurrency.limit import Limit, Probe
from seawall.admission.concurrency.queue import INTERVAL_S, Queue
from seawall.admission.concurrency.stragglers import Stragglers

MAX_CLASSES = 6
"""For each rank."""

APART, ALIKE = 4.0, 2.0
QUICKEST_S = 0.002
UNKNOWN_COST_S = 0.005
STRAGGLES_AT, STRAGGLES_AFTER_S = 20, 1.0
"""Times the usual response time, and at least these seconds."""

COMMON = 0.2
"""If this share of a route's requests straggle, that is its usual way."""

ABANDONED_AFTER_S = 300.0

Rank = Literal["check", "critical", "usual"]


class Route:
    __slots__ = (
        "began",
        "cost",
        "held",
        "in_flight",
        "latency",
        "latency_class",
        "overtaken",
        "rank",
        "samples",
        "sorted_at",
        "tail",
    )

    def __init__(self, rank: Rank = "usual") -> None:
        self.rank = rank
        self.latency_class: LatencyClass | None = None
        self.in_flight = self.samples = 0
        self.held = False
        """Whether a request has had to wait since it was last sorted."""
        self.began = 0.0
        """The sum of the times at which those in flight began."""
        self.overtaken = 0.0
        """When the newest of those that have ended began."""
        self.tail = 0.0
        """The share of its requests that lately were stragglers."""
        self.latency = self.sorted_at = 0.0
        self.cost = UNKNOWN_COST_S
        """For how long the start of one of its requests holds the event loop."""


class Permit:
    __slots__ = ("began", "latency_class", "probe", "route")

    def __init__(self, route: Route, latency_class: LatencyClass, began: float, probe: Probe | None) -> None:
        self.route, self.latency_class, self.began, self.probe = route, latency_class, began, probe


class Waiter:
    __slots__ = ("answer", "background", "gone", "route", "since")

    answer: Any
    """The driver's."""

    def __init__(self, route: Route, since: float, background: bool = False) -> None:
        self.route, self.since, self.background, self.gone = route, since, background, False


class LatencyClass:
    def __init__(self, latency: float) -> None:
        self.limit, self.stragglers = Limit(), Stragglers()
        self.queue: Queue[Waiter] = Queue()
        self.returning: deque[Waiter] = deque()
        """Requests that gave up their places for a while. They go first, and cannot be refused."""
        self.latency = latency
        """Of the routes that take most of its time."""
        self.permits: OrderedDict[Permit, None] = OrderedDict()
        self.began = 0.0
        self._straggling: OrderedDict[Permit, None] = OrderedDict()
        self._moved_at = 0.0

    @property
    def full(self) -> bool:
        return self.limit.in_flight >= self.limit.value or len(self._straggling) >= self.stragglers.value

    def start(self, route: Route, now: float) -> Permit:
        permit = Permit(route, self, now, self.limit.began(now))
        self.permits[permit] = None
        route.in_flight += 1
        route.began += now
        self.began += now
        self._moved_at = now
        return permit

    def postpone(self, permit: Permit, now: float) -> None:
        """The request starts only now. Its wait behind those admitted with it is not its response time."""
        if permit in self.permits:
            delay, permit.began = now - permit.began, now
            permit.route.began += delay
            self.began += delay
            if permit.probe:
                permit.probe.open_began += delay

    def end(self, permit: Permit, now: float, telling: bool) -> bool:
        """Returns whether it tells how quick its route is."""
        route, seconds = permit.route, max(now - permit.began, QUICKEST_S)
        if permit not in self.permits:
            if self._straggling.pop(permit, 0) is None and telling and now > permit.began:
                self.stragglers.ended(now, now - permit.began, len(self._straggling))
                route.tail += (1 - route.tail) / 30
                if route.tail > COMMON:
                    route.latency = max(route.latency, route.tail * seconds)
                    if not self.stragglers.swollen(seconds):
                        self.limit.include(route.tail * seconds)
            return False
        self._count_out(permit, now, telling)
        if telling:
            route.samples += 1
            route.tail -= route.tail / 30
            route.latency += (seconds - route.latency) / min(route.samples, 10)
            route.overtaken = max(route.overtaken, permit.began)
            self.latency += (route.latency - self.latency) * route.latency / (route.latency + 4 * self.latency)
        return telling

    def tidy(self, now: float) -> None:
        """Sets the stragglers apart, and stops counting what seems never to end."""
        while self.permits:
            permit = next(iter(self.permits))
            route, age = permit.route, now - permit.began
            usual = max(route.latency, self.limit.baseline)
            left_behind = route.overtaken > permit.began and age > max(STRAGGLES_AFTER_S, STRAGGLES_AT * usual)
            if not (left_behind or age > ABANDONED_AFTER_S):
                break
            self._count_out(permit, now, False)
            self._straggling[permit] = None
        while self._straggling and now - next(iter(self._straggling)).began > ABANDONED_AFTER_S:
            self._straggling.popitem(last=False)

    def stuck(self, now: float) -> bool:
        """Whether nothing has gone in for so long that one more should be tried."""
        return abs(now - self._moved_at) > max(INTERVAL_S, 3 * (self.limit.baseline or INTERVAL_S))

    def mean_age(self, now: float) -> float:
        return now - self.began / len(self.permits) if self.permits else 0.0

    def pace(self, route: Route, now: float) -> float:
        """About how long its requests take, counting those of other routes that have yet to end."""
        count, began = len(self.permits), self.began
        if route.latency_class is self:
            count, began = count - route.in_flight, began - route.began
        return max(self.latency, QUICKEST_S, now - began / count if count else 0)

    def hand_over(self, route: Route, other: LatencyClass, now: float) -> None:
        moving = [permit for permit in self.permits if permit.route is route]
        for permit in moving:
            del self.permits[permit]
            permit.latency_class = other
        other.permits = OrderedDict.fromkeys(sorted([*other.permits, *moving], key=lambda permit: permit.began))
        for latency_class, sign in ((self, -1), (other, 1)):
            latency_class.limit.count(now, sign * route.in_flight)
            latency_class.began += sign * route.began
        self.queue.move(lambda waiter: waiter.route is route, other.queue)
        other.returning += [waiter for waiter in self.returning if waiter.route is route]
        self.returning = deque(waiter for waiter in self.returning if waiter.route is not route)
        route.latency_class = other

    def _count_out(self, permit: Permit, now: float, telling: bool) -> None:
        route = permit.route
        del self.permits[permit]
        route.in_flight -= 1
        self.limit.ended(now, permit.began, permit.probe, telling)
        route.began = route.began - permit.began if route.in_flight else 0.0
        self.began = self.began - permit.began if self.permits else 0.0


def home(classes: list[LatencyClass], route: Route) -> LatencyClass:
    """A route that is not yet known starts among the slowest, where it can do least harm."""
    if not classes:
        classes.append(LatencyClass(0))
    route.latency_class = max(classes, key=lambda latency_class: latency_class.latency)
    return route.latency_class


def sort(classes: list[LatencyClass], route: Route, latency_class: LatencyClass, seconds: float, now: float) -> None:
    """A route moves only on the word of a request that has just ended, since a shared resource slows all alike."""

    def distance(other: LatencyClass) -> float:
        ratio = route.latency / other.pace(route, now)
        return max(ratio, 1 / ratio)

    route.sorted_at, route.held = now, False
    better, pace = next((each for each in classes if distance(each) < ALIKE), None), latency_class.pace(route, now)
    if max(route.latency, seconds) * APART < pace or min(route.latency, seconds) > APART * pace:
        if len(latency_class.permits) == route.in_flight and not latency_class.queue:
            latency_class.latency = route.latency  # it has nobody to get away from
            return
        if not better and len(classes) < MAX_CLASSES:
            classes.append(LatencyClass(route.latency))
        better = better or min(classes, key=distance)
    elif better and classes.index(better) > classes.index(latency_class):
        return
    if better and better is not latency_class:
        if max(latency_class.limit.baseline, route.latency) * APART < pace:
            latency_class.limit.forget()  # its baseline was this route's
        latency_class.hand_over(route, better, now)
