"""Decides which requests go in, wait or are refused. It is handed the time, and its driver does the waking."""

import math
from collections.abc import Iterator

from seawall.admission.concurrency.latency_classes import APART, QUICKEST, Lane, Permit, Rank, Route, Waiter, home, sort
from seawall.admission.concurrency.queue import INTERVAL

SCOUTS = 8
SORT_EVERY = 0.1
MAX_PRESSURE = 10.0


class Gate:
    def __init__(self) -> None:
        self.in_flight = self.admitted = self.refused = 0
        self.pressure = 1.0
        """About how many times more is offered than is served, up to `MAX_PRESSURE`."""
        self._refused_at = self._weighed_at = -math.inf
        self._weighed = 0, 0
        self._lanes: dict[Rank, list[Lane]] = {"check": [], "critical": [], "usual": []}
        self._scouts: dict[Route, Waiter] = {}  # let past a full lane, to find out whether their routes belong there
        self._scouting: set[Route] = set()

    @property
    def lanes(self) -> list[Lane]:
        return [lane for lanes in self._lanes.values() for lane in lanes]

    @property
    def waiting(self) -> int:
        return sum(len(lane.queue) + len(lane.returning) for lane in self.lanes)

    def overloaded(self, now: float) -> bool:
        return 0 <= now - self._refused_at < INTERVAL

    def enter(self, route: Route, now: float) -> Permit | None:
        """A permit if there is room and nobody waits."""
        lane = route.lane or home(self._lanes[route.rank], route)
        if lane.full or lane.queue or lane.returning:
            return None
        lane.queue.unhindered += 1
        return self._start(route, now)

    def wait(self, waiter: Waiter) -> Lane:
        route, now = waiter.route, waiter.since
        lane = route.lane or home(self._lanes[route.rank], route)
        lane.tidy(now)
        lane.limit.pressed |= lane.limit.in_flight >= lane.limit.value
        route.held = True
        lane.queue.add(waiter)
        if lane.full and not route.in_flight and route.latency * APART < lane.pace(route, now):
            self._scouts.setdefault(route, waiter)
        return lane

    def come_back(self, waiter: Waiter) -> None:
        assert waiter.route.lane
        waiter.route.lane.returning.append(waiter)

    def leave(self, permit: Permit, now: float, telling: bool = True) -> None:
        route, lane = permit.route, permit.lane
        self.in_flight -= 1
        self._scouting.discard(route)
        if lane.end(permit, now, telling) and (route.held or not 0 <= now - route.sorted_at < SORT_EVERY):
            lane.tidy(now)
            sort(self._lanes[route.rank], route, lane, max(now - permit.began, QUICKEST), now)

    def admit(self, now: float, budget: float = math.inf) -> Iterator[tuple[Waiter, Permit]]:
        """From each lane, the waiters that it has room for, until starting them would hold the loop for `budget`."""
        scouts, self._scouts = self._scouts, {}
        self._scouting = {route for route in self._scouting if route.in_flight}
        for route, scout in scouts.items():
            if not (scout.gone or route.in_flight) and len(self._scouting) < SCOUTS:
                self._scouting.add(route)
                scout.gone = True
                yield scout, self._start(route, now)
        for rank, lanes in self._lanes.items():
            behind = False
            for lane in lanes:
                left = budget
                while left > 0 and (waiter := self._next(lane, now)):
                    left, waiter.gone = left - waiter.route.cost, True
                    yield waiter, self._start(waiter.route, now)
                if lane.queue:
                    lane.limit.pressed |= lane.limit.in_flight >= lane.limit.value
                    behind |= left <= 0
            if behind and rank == "critical":
                return

    def refuse(self, now: float) -> Iterator[Waiter]:
        if not 0 <= now - self._weighed_at < INTERVAL:
            admitted, refused = self.admitted - self._weighed[0], self.refused - self._weighed[1]
            self.pressure = min(MAX_PRESSURE, 1 + refused / (admitted or 1))
            self._weighed, self._weighed_at = (self.admitted, self.refused), now
        for lane in self.lanes:
            lane.tidy(now)
            for waiter in lane.queue.refuse(now, lane.limit.baseline or min(2 * lane.mean_age(now), INTERVAL)):
                self.refused, self._refused_at, waiter.gone = self.refused + 1, now, True
                yield waiter

    def _next(self, lane: Lane, now: float) -> Waiter | None:
        if lane.full and not lane.stuck(now):
            return None
        while lane.returning:
            if not (waiter := lane.returning.popleft()).gone:
                self.admitted -= 1
                return waiter
        return lane.queue.pop()

    def _start(self, route: Route, now: float) -> Permit:
        assert route.lane
        self.in_flight += 1
        self.admitted += 1
        return route.lane.start(route, now)
