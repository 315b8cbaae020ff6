"""The production gate, on a simulated clock, in front of pools of simulated workers."""

import heapq
import itertools
import random
from collections import deque
from typing import NamedTuple

from seawall.admission.concurrency.gate import Gate
from seawall.admission.concurrency.latency_classes import Route, Waiter


class Outcome(NamedTuple):
    route: str
    arrived: float
    took: float
    served: bool


class Pool:
    """`seconds(now, rng)` is how long one request holds one of its places."""

    def __init__(self, size, seconds):
        self.free, self.waiting = size, deque()
        self.seconds = seconds if callable(seconds) else lambda now, rng: seconds


class World:
    def __init__(self, seed):
        self.gate, self.rng, self.now = Gate(), random.Random(seed), 0.0
        self.outcomes, self.most_in_flight = [], {}
        self._events, self._order, self._check_due = [], itertools.count(), False

    def offer(self, name, pool, rate, start=0.0, stop=1e9, critical=False, background=False):
        route = Route("critical" if critical else "usual")

        def arrive():
            if self.now < stop:
                self.request(name, route, pool, background)
                self._after(self.rng.expovariate(rate(self.now) if callable(rate) else rate), arrive)

        self._after(start, arrive)
        return route

    def request(self, name, route, pool, background=False):
        request = name, pool, self.now
        if permit := self.gate.enter(route, self.now):
            self._start(request, permit)
        else:
            waiter = Waiter(route, self.now, background)
            waiter.answer = request
            self.gate.wait(waiter)
            self._dispatch()

    def run(self, until):
        while self._events and self._events[0][0] < until:
            self.now, _, event = heapq.heappop(self._events)
            event()
            second = int(self.now)
            self.most_in_flight[second] = max(self.most_in_flight.get(second, 0), self.gate.in_flight)
        self.now = until
        return self

    def between(self, start, stop, route=None):
        return [each for each in self.outcomes if start <= each.arrived < stop and route in (None, each.route)]

    def goodput(self, start, stop, route=None):
        return sum(each.served for each in self.between(start, stop, route)) / (stop - start)

    def refused(self, start=0, stop=1e9, route=None):
        return sum(not each.served for each in self.between(start, stop, route))

    def p99(self, start, stop, served=True, route=None):
        waits = sorted(each.took for each in self.between(start, stop, route) if each.served == served)
        return waits[int(0.99 * len(waits))]

    def _after(self, delay, event):
        heapq.heappush(self._events, (self.now + delay, next(self._order), event))

    def _start(self, request, permit):
        name, pool, arrived = request

        def finish():
            pool.free += 1
            if pool.waiting:
                self._start(*pool.waiting.popleft())
            self.outcomes.append(Outcome(name, arrived, self.now - arrived, True))
            self.gate.leave(permit, self.now)
            self._dispatch()

        if pool.free:
            pool.free -= 1
            self._after(pool.seconds(self.now, self.rng), finish)
        else:
            pool.waiting.append((request, permit))

    def _dispatch(self):
        for waiter in self.gate.refuse(self.now):
            name, _, arrived = waiter.answer
            self.outcomes.append(Outcome(name, arrived, self.now - arrived, False))
        for waiter, permit in self.gate.admit(self.now):
            self._start(waiter.answer, permit)
        if not self._check_due and self.gate.waiting:
            self._check_due = True
            self._after(0.01, self._check)

    def _check(self):
        self._check_due = False
        self._dispatch()
