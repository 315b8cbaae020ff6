"""Groups routes of about the same response time into latency classes, each with one limit and one queue.

Routes that compete for one resource are thus limited together, and a slow route cannot take a quick one's places.
"""

from __future__ import annotations

from collections import OrderedDict, deque
from dataclasses import dataclass
from typing import Any, Literal

from seawall.admission.concurrency.limit import Limit, Probe
from seawall.admission.concurrency.queue import INTERVAL_S, Queue
from seawall.admission.concurrency.stragglers import Stragglers

MAX_CLASSES = 6
"""The most latency classes for each rank."""

APART, ALIKE = 4.0, 2.0
"""A route leaves a class that is `APART` times quicker or slower, and joins one that is within `ALIKE` times."""
QUICKEST_S = 0.002
"""Response times below this count as equal."""
UNKNOWN_COST_S = 0.005
STRAGGLES_AT, STRAGGLES_AFTER_S = 20, 1.0
"""An overtaken request is a straggler once its age is both this many usual response times and these seconds."""

COMMON = 0.2
"""If this share of a route's requests straggle, they count towards its usual response time."""

LATENCY_SAMPLES, TAIL_SAMPLES, INERTIA = 10, 30, 4
"""How many requests `Route.latency` and `Route.tail` average over, and how much `LatencyClass.latency` resists one."""

STUCK_RATIO, ABANDONED_AFTER_S = 3, 300.0
"""A class is stuck once it starts nothing for `STUCK_RATIO` baselines. An abandoned request no longer counts."""

Rank = Literal["check", "critical", "usual"]
"""A request's priority, highest first. A check is a health check."""


@dataclass(slots=True, eq=False)
class Route:
    """What the gate has learnt about one kind of request, such as `GET /users/*`. Times are in seconds."""

    rank: Rank = "usual"
    latency_class: LatencyClass | None = None
    in_flight: int = 0
    samples: int = 0
    held: bool = False
    """Whether a request has had to wait since the route was last classified."""
    began: float = 0.0
    """The sum of the start times of its requests in flight."""
    overtaken: float = 0.0
    """The latest start time among its requests that have ended. An older request has been overtaken."""
    tail: float = 0.0
    """The share of its recent requests that were stragglers."""
    latency: float = 0.0
    """A moving average of its response time."""
    classified_at: float = 0.0
    cost: float = UNKNOWN_COST_S
    """How long starting one of its requests blocks the event loop."""


class Permit:
    """One request's place under a limit, from when it starts until `Gate.leave`."""

    __slots__ = ("began", "latency_class", "probe", "route")

    def __init__(self, route: Route, latency_class: LatencyClass, began: float, probe: Probe | None) -> None:
        self.route, self.latency_class, self.began, self.probe = route, latency_class, began, probe


class Waiter:
    """A request in a queue. It is `gone` once it has started, been refused or been withdrawn."""

    __slots__ = ("answer", "background", "gone", "route", "since")

    answer: Any
    """Whatever the driver needs to wake the request. The gate never reads it."""

    def __init__(self, route: Route, since: float, background: bool = False) -> None:
        self.route, self.since, self.background, self.gone = route, since, background, False


class LatencyClass:
    """The limit, the queue and the requests in flight of routes that are about equally quick."""

    def __init__(self, latency: float) -> None:
        self.limit, self.stragglers = Limit(), Stragglers()
        self.queue: Queue[Waiter] = Queue()
        self.returning: deque[Waiter] = deque()
        """Requests that gave up their places for a while. They go first, and cannot be refused."""
        self.latency = latency
        """The response time of its routes in seconds, weighted towards the slower ones."""
        self.permits: OrderedDict[Permit, None] = OrderedDict()
        self.began = 0.0
        """The sum of the start times of `permits`."""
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
        """Moves the request's start to `now`, so that waiting for its turn on the loop is not response time."""
        if permit in self.permits:
            delay, permit.began = now - permit.began, now
            permit.route.began += delay
            self.began += delay
            if permit.probe:
                permit.probe.open_began += delay

    def end(self, permit: Permit, now: float, sampled: bool) -> bool:
        """Counts a request out. Returns whether its response time went into its route's `latency`."""
        route, seconds = permit.route, max(now - permit.began, QUICKEST_S)
        if permit not in self.permits:
            if self._straggling.pop(permit, 0) is None and sampled and now > permit.began:
                self.stragglers.ended(now, now - permit.began, len(self._straggling))
                route.tail += (1 - route.tail) / TAIL_SAMPLES
                if route.tail > COMMON:
                    route.latency = max(route.latency, route.tail * seconds)
                    if not self.stragglers.congested(seconds):
                        self.limit.include(route.tail * seconds)
            return False
        self._count_out(permit, now, sampled)
        if sampled:
            route.samples += 1
            route.tail -= route.tail / TAIL_SAMPLES
            route.latency += (seconds - route.latency) / min(route.samples, LATENCY_SAMPLES)
            route.overtaken = max(route.overtaken, permit.began)
            self.latency += (route.latency - self.latency) * route.latency / (route.latency + INERTIA * self.latency)
        return sampled

    def set_stragglers_apart(self, now: float) -> None:
        """Moves stragglers from the main limit to their own, and stops counting abandoned requests."""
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
        """Whether no request has started for so long that one should be tried despite the limit."""
        return abs(now - self._moved_at) > max(INTERVAL_S, STUCK_RATIO * (self.limit.baseline or INTERVAL_S))

    def mean_age(self, now: float) -> float:
        return now - self.began / len(self.permits) if self.permits else 0.0

    def pace(self, route: Route, now: float) -> float:
        """The response time to compare `route` with: at least the mean age of other routes' requests in flight."""
        count, began = len(self.permits), self.began
        if route.latency_class is self:
            count, began = count - route.in_flight, began - route.began
        return max(self.latency, QUICKEST_S, now - began / count if count else 0)

    def hand_over(self, route: Route, other: LatencyClass, now: float) -> None:
        """Moves a route to `other`, with its requests in flight and those that wait."""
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

    def _count_out(self, permit: Permit, now: float, sampled: bool) -> None:
        route = permit.route
        del self.permits[permit]
        route.in_flight -= 1
        self.limit.ended(now, permit.began, permit.probe, sampled)
        route.began = route.began - permit.began if route.in_flight else 0.0
        self.began = self.began - permit.began if self.permits else 0.0


def classify(classes: list[LatencyClass], permit: Permit, now: float) -> None:
    """Moves the route of a request that has just ended to another latency class, if it no longer fits its own.

    Both that request's response time and the route's average must be far from the class's, since a shared resource
    slows all routes alike.
    """
    route, latency_class, seconds = permit.route, permit.latency_class, max(now - permit.began, QUICKEST_S)

    def distance(other: LatencyClass) -> float:
        ratio = route.latency / other.pace(route, now)
        return max(ratio, 1 / ratio)

    route.classified_at, route.held = now, False
    better, pace = next((each for each in classes if distance(each) < ALIKE), None), latency_class.pace(route, now)
    if max(route.latency, seconds) * APART < pace or min(route.latency, seconds) > APART * pace:
        if len(latency_class.permits) == route.in_flight and not latency_class.queue:
            latency_class.latency = route.latency  # it is alone in its class, so the class follows it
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
