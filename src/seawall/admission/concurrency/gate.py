"""Decides which requests go in, wait or are refused. It is handed the time, and its driver does the waking."""

import math
from collections.abc import Iterator

from seawall.admission.concurrency.latency_classes import (
    APART,
    QUICKEST_S,
    LatencyClass,
    Permit,
    Rank,
    Route,
    Waiter,
    home,
    sort,
)
from seawall.admission.concurrency.queue import INTERVAL_S

SCOUTS = 8
SORT_EVERY_S = 0.1
MAX_PRESSURE = 10.0


class Gate:
    def __init__(self) -> None:
        self.in_flight = self.admitted = self.refused = 0
        self.pressure = 1.0
        """About how many times more is offered than is served, up to `MAX_PRESSURE`."""
        self._refused_at = self._weighed_at = -math.inf
        self._weighed = 0, 0
        self._classes: dict[Rank, list[LatencyClass]] = {"check": [], "critical": [], "usual": []}
        # let past a full latency class, to find out whether their routes belong there
        self._scouts: dict[Route, Waiter] = {}
        self._scouting: set[Route] = set()

    @property
    def classes(self) -> list[LatencyClass]:
        return [latency_class for classes in self._classes.values() for latency_class in classes]

    @property
    def waiting(self) -> int:
        return sum(len(latency_class.queue) + len(latency_class.returning) for latency_class in self.classes)

    def overloaded(self, now: float) -> bool:
        return 0 <= now - self._refused_at < INTERVAL_S

    def enter(self, route: Route, now: float) -> Permit | None:
        """A permit if there is room and nobody waits."""
        latency_class = route.latency_class or home(self._classes[route.rank], route)
        if latency_class.full or latency_class.queue or latency_class.returning:
            return None
        latency_class.queue.unhindered += 1
        return self._start(route, now)

    def wait(self, waiter: Waiter) -> LatencyClass:
        route, now = waiter.route, waiter.since
        latency_class = route.latency_class or home(self._classes[route.rank], route)
        latency_class.tidy(now)
        latency_class.limit.pressed |= latency_class.limit.in_flight >= latency_class.limit.value
        route.held = True
        latency_class.queue.add(waiter)
        if latency_class.full and not route.in_flight and route.latency * APART < latency_class.pace(route, now):
            self._scouts.setdefault(route, waiter)
        return latency_class

    def come_back(self, waiter: Waiter) -> None:
        assert waiter.route.latency_class
        waiter.route.latency_class.returning.append(waiter)

    def leave(self, permit: Permit, now: float, telling: bool = True) -> None:
        route, latency_class = permit.route, permit.latency_class
        self.in_flight -= 1
        self._scouting.discard(route)
        if latency_class.end(permit, now, telling) and (route.held or not 0 <= now - route.sorted_at < SORT_EVERY_S):
            latency_class.tidy(now)
            sort(self._classes[route.rank], route, latency_class, max(now - permit.began, QUICKEST_S), now)

    def admit(self, now: float, budget: float = math.inf) -> Iterator[tuple[Waiter, Permit]]:
        """From each latency class, the waiters that it has room for, until starting them would hold the loop for
        `budget`.
        """
        scouts, self._scouts = self._scouts, {}
        self._scouting = {route for route in self._scouting if route.in_flight}
        for route, scout in scouts.items():
            if not (scout.gone or route.in_flight) and len(self._scouting) < SCOUTS:
                self._scouting.add(route)
                scout.gone = True
                yield scout, self._start(route, now)
        for rank, classes in self._classes.items():
            behind = False
            for latency_class in classes:
                left = budget
                while left > 0 and (waiter := self._next(latency_class, now)):
                    left, waiter.gone = left - waiter.route.cost, True
                    yield waiter, self._start(waiter.route, now)
                if latency_class.queue:
                    latency_class.limit.pressed |= latency_class.limit.in_flight >= latency_class.limit.value
                    behind |= left <= 0
            if behind and rank == "critical":
                return

    def refuse(self, now: float) -> Iterator[Waiter]:
        if not 0 <= now - self._weighed_at < INTERVAL_S:
            admitted, refused = self.admitted - self._weighed[0], self.refused - self._weighed[1]
            self.pressure = min(MAX_PRESSURE, 1 + refused / (admitted or 1))
            self._weighed, self._weighed_at = (self.admitted, self.refused), now
        for latency_class in self.classes:
            latency_class.tidy(now)
            for waiter in latency_class.queue.refuse(
                now, latency_class.limit.baseline or min(2 * latency_class.mean_age(now), INTERVAL_S)
            ):
                self.refused, self._refused_at, waiter.gone = self.refused + 1, now, True
                yield waiter

    def _next(self, latency_class: LatencyClass, now: float) -> Waiter | None:
        if latency_class.full and not latency_class.stuck(now):
            return None
        while latency_class.returning:
            if not (waiter := latency_class.returning.popleft()).gone:
                self.admitted -= 1
                return waiter
        return latency_class.queue.pop()

    def _start(self, route: Route, now: float) -> Permit:
        assert route.latency_class
        self.in_flight += 1
        self.admitted += 1
        return route.latency_class.start(route, now)
