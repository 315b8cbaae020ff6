"""The demo's receivers: how each behaves, and what it counts for itself."""

import asyncio
import math
from collections.abc import Callable
from time import monotonic

from seawall.cli.commands.demo.market import Clock, Publisher, Quote
from seawall.cli.pacing import Pacer
from seawall.client.fabric import Fabric
from seawall.client.feeds.feed import Feed
from seawall.errors import Error, TooSlow
from seawall.events import Loss, Message, Policy, Undecodable

Pace = Callable[[float], float]
"""From the demo's progress to a receiver's speed, as a multiple of its publisher's."""


class Receiver:
    """A subscriber that works at a scripted pace, and counts what it gets."""

    def __init__(
        self, name: str, story: str, source: Publisher, policy: Policy, pace: Pace, max_lag: int | None = None
    ) -> None:
        self.name, self.story, self.source, self.policy = name, story, source, policy
        self.delivered = self.lost = 0
        self.in_order = True
        self.longest_delay = 0.0
        self._pace, self._max_lag, self._pacer = pace, max_lag, Pacer()
        self._last_number = 0

    @property
    def conflated(self) -> int:
        return self._feed.stats.conflated

    @property
    def unaccounted(self) -> int:
        return self.source.offered - self.delivered - self.conflated - self.lost

    @property
    def state(self) -> tuple[str, str]:
        """Its state and the reason, as the node last reported them."""
        stats = self._feed.stats
        return stats.state, stats.reason

    async def subscribe(self, fabric: Fabric, since: str | None = None) -> None:
        topic = fabric.topic(self.source.topic, type=Quote)
        self._feed: Feed[Message[Quote] | Loss | Undecodable] = await topic.subscribe(
            name=self.name, on_slow=self.policy, max_lag=self._max_lag, since=since
        )

    async def run(self, fabric: Fabric, clock: Clock) -> None:
        while True:
            try:
                async for event in self._feed:
                    self._count(event)
                    await self._handle(clock)
                return
            except TooSlow as error:
                cut_off = self._feed
                await self.subscribe(fabric, error.position)
                await cut_off.close()

    def _count(self, event: Message[Quote] | Loss | Undecodable) -> None:
        if isinstance(event, Undecodable):
            raise Error(f"{self.name} got a message that is not a quote")
        if isinstance(event, Loss):
            self.lost += event.count or 0
            return
        self.delivered += 1
        self.in_order &= event.value.number > self._last_number
        self._last_number = event.value.number
        self.longest_delay = max(self.longest_delay, monotonic() - event.value.sent)

    async def _handle(self, clock: Clock) -> None:
        """Sleeps for as long as its work on one message would take."""
        while not (speed := self._pace(clock.progress) if clock.progress < 1 else math.inf):
            await asyncio.sleep(0.02)
        if speed < math.inf:
            await self._pacer.wait(1 / (speed * self.source.rate))


class Worker(Receiver):
    """A receiver that reads at once into its own queue, where the node cannot see its lag.

    It pauses when that is full.
    """

    _queued = 0

    async def _handle(self, clock: Clock) -> None:
        self._queued += 1
        if self._queued >= self.source.rate * clock.seconds / 20 and clock.progress < 1:
            await self._feed.pause()
            while self._queued:
                await super()._handle(clock)
                self._queued -= 1
            await self._feed.resume()


def cast(prices: Publisher, orders: Publisher, seconds: int) -> list[Receiver]:
    """The demo's receivers. Their limits scale with the demo's length, so that a short run shows the same things."""
    lag = prices.rate * seconds // 20
    return [
        Receiver("quick-1", "keeps up", prices, "spool", _steady(math.inf)),
        Receiver("quick-2", "keeps up, whatever the others do", prices, "spool", _steady(math.inf)),
        Receiver("stalls", "stalls, then catches up from the log", prices, "spool", _stall(0.12, 0.42, 3)),
        Receiver("born-slow", "always slow: gets only each symbol's newest price", prices, "conflate", _steady(0.1)),
        Receiver("declining", "slows by degrees: skips old prices, told how many", prices, "drop", _decline, lag),
        Worker("busy", "reads quickly but works slowly, so it pauses itself", prices, "conflate", _steady(0.5)),
        Receiver(
            "frozen",
            "freezes, is cut off, and resumes where it left off",
            prices,
            "disconnect",
            _stall(0.5, 0.75, 4),
            lag,
        ),
        Receiver(
            "auditor",
            "stalls, and a rule makes the orders topic wait for it",
            orders,
            "block",
            _stall(0.3, 0.3 + min(0.3, 6 / seconds), 3),  # less than a publish's timeout
            min(orders.rate, orders.rate * seconds // 20),
        ),
    ]


def _steady(speed: float) -> Pace:
    return lambda progress: speed


def _stall(start: float, end: float, then: float) -> Pace:
    return lambda progress: 0 if start <= progress < end else then


def _decline(progress: float) -> float:
    return max(0.1, 1.4 - 1.8 * progress)
