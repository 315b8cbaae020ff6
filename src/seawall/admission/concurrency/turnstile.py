"""Runs a gate on an event loop, and keeps the loop free enough for the gate to see what is coming.

A server takes in about one new connection each turn of its loop. If each turn also runs a slice of the application, the
queue stands in the kernel, where no gate can judge it. So after a millisecond of work nothing more starts until the
loop has turned a few times with no new request.
"""

import asyncio
from time import monotonic, thread_time

from seawall.admission.concurrency.gate import Gate
from seawall.admission.concurrency.latency_classes import Permit, Route, Waiter
from seawall.base.futures import resolve

WORK_BETWEEN_LOOKS_S = 0.001
QUIET_TURNS = 7
"""From `accept` to the application, a request takes up to six."""

LONGEST_LOOK_S = 0.05
SLICE_S = 0.005
CHECK_EVERY_S = 0.01


class Turnstile:
    def __init__(self) -> None:
        self.gate = Gate()
        self.loop = asyncio.get_running_loop()
        self._looking = False
        self._quiet = 0
        self._worked = self._looked = self._turned_at = self._checked_at = 0.0
        self._left_at = self._timed_at = self._cpu = 0.0
        self._starting: Route | None = None
        self._started_at = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def enter(self, route: Route) -> Permit | None:
        """With no permit, the request must `join` the queue."""
        if self._looking:
            return None
        now = monotonic()
        # A request that comes on the heels of work may be the first of many that stood in the kernel meanwhile.
        if self._worked > WORK_BETWEEN_LOOKS_S and now - self._left_at < SLICE_S:
            return None
        if (passed := now - self._timed_at) > WORK_BETWEEN_LOOKS_S:
            before, self._cpu, self._timed_at = self._cpu, thread_time(), now
            if self._cpu - before > passed / 2 and self.gate.in_flight:
                return None
        return self.gate.enter(route, now)

    def join(self, route: Route, background: bool) -> tuple[Waiter, bool]:
        """The waiter, which is for `wait`, and whether its wait may be long."""
        waiter = Waiter(route, monotonic(), background)
        waiter.answer = self.loop.create_future()
        latency_class = self.gate.wait(waiter)
        self._quiet = 0
        if not self._looking and not (self._timer and latency_class.full and self._worked <= WORK_BETWEEN_LOOKS_S):
            self._look(waiter.since)
        return waiter, not latency_class.queue.overloaded

    async def wait(self, waiter: Waiter) -> Permit | None:
        """`None` if it is refused or withdrawn."""
        try:
            permit: Permit | None = await waiter.answer
        except asyncio.CancelledError:
            waiter.gone = True
            if not waiter.answer.cancelled() and (permit := waiter.answer.result()):
                self.leave(permit, telling=False)
            raise
        if permit:
            now = monotonic()
            self._note_cost(now)
            self._starting, self._started_at = permit.route, now
            permit.latency_class.postpone(permit, now)
        return permit

    def withdraw(self, waiter: Waiter, refused: bool = False) -> None:
        waiter.gone = True
        if not waiter.answer.done():
            self.gate.refused += refused
            waiter.answer.set_result(None)

    def rejoin(self, route: Route) -> Waiter:
        """For a request that gave its permit back while it waited for its caller. It is never refused."""
        waiter = Waiter(route, monotonic())
        waiter.answer = self.loop.create_future()
        self.gate.come_back(waiter)
        if not self._looking:
            self._look(waiter.since)
        return waiter

    def leave(self, permit: Permit, telling: bool = True) -> None:
        now = monotonic()
        self.gate.leave(permit, now, telling)
        self._worked = (self._worked if permit.began - self._left_at < SLICE_S else 0) + now - permit.began
        self._left_at = now
        if self._timer and not self._looking:
            self._look(now)

    def _look(self, now: float) -> None:
        self._looking, self._quiet, self._looked, self._turned_at = True, 0, 0.0, now
        self.loop.call_soon(self._turn)

    def _turn(self) -> None:
        now = monotonic()
        if self._starting:
            self._note_cost(now)
        else:  # a long turn was someone else's work, and should not use up the look
            self._looked += min(now - self._turned_at, SLICE_S)
        self._turned_at = now
        self._quiet += 1
        if now - self._checked_at > CHECK_EVERY_S / 2:
            self._refuse(now)
        if self._quiet < QUIET_TURNS and self._looked < LONGEST_LOOK_S:
            self.loop.call_soon(self._turn)
            return
        self._looking, self._worked = False, 0.0
        admitted, cost = False, 0.0
        for waiter, permit in self.gate.admit(now, max(SLICE_S, self._looked)):
            admitted, cost = True, cost + waiter.route.cost
            if waiter.answer.done():  # cancelled in this very turn
                self.gate.leave(permit, now, telling=False)
            else:
                waiter.answer.set_result(permit)
        if admitted:
            self._look(now)
            if cost < WORK_BETWEEN_LOOKS_S / 4 and not self.gate.waiting:
                self._quiet = QUIET_TURNS
        elif not self._timer and self.gate.waiting:
            self._timer = self.loop.call_later(CHECK_EVERY_S, self._check)

    def _check(self) -> None:
        self._timer = None
        if not self._looking:
            self._look(monotonic())

    def _refuse(self, now: float) -> None:
        self._checked_at = now
        for waiter in self.gate.refuse(now):
            resolve(waiter.answer, None)

    def _note_cost(self, now: float) -> None:
        """Those admitted together are woken one after another, and the next turn comes right behind them."""
        if route := self._starting:
            seconds = now - self._started_at
            route.cost += (seconds - route.cost) * (0.5 if seconds > route.cost else 0.25)
            self._starting = None
