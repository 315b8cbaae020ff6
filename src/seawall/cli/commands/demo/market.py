"""The demo's clock and its publishers."""

import math
import random
from time import monotonic

from msgspec import Struct

from seawall.cli.pacing import TICK_S, Pacer
from seawall.client.fabric import Fabric

SYMBOLS = "AAPL", "AMZN", "ASML", "GOOG", "META", "MSFT", "NFLX", "NVDA", "SAP", "SONY", "TSLA", "TSM"
_CATCH_UP_SHARE = 0.1


class Quote(Struct):
    number: int
    symbol: str
    price: float
    sent: float


class Clock:
    """The time within one run of the demo."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._start = monotonic()

    def start(self) -> None:
        self._start = monotonic()

    @property
    def elapsed(self) -> float:
        return monotonic() - self._start

    @property
    def progress(self) -> float:
        """From 0 to 1 while the publishers run. The last part of the time is for everyone to catch up."""
        return self.elapsed / (self.seconds * (1 - _CATCH_UP_SHARE))


class Publisher:
    """Publishes random quotes to a topic, at `rate` a second."""

    def __init__(self, topic: str, rate: int) -> None:
        self.topic, self.rate = topic, rate
        self.offered = 0
        self.waited = 0.0
        """The seconds spent on publishes that took longer than a tick."""
        self.finished = False
        self._waiting_since = math.inf
        self._prices = {symbol: random.uniform(50, 500) for symbol in SYMBOLS}

    @property
    def held(self) -> bool:
        return monotonic() - self._waiting_since > 0.25

    async def run(self, fabric: Fabric, clock: Clock) -> None:
        topic, pacer, count = fabric.topic(self.topic, type=Quote), Pacer(), round(self.rate * TICK_S)
        while clock.progress < 1:
            await pacer.wait(TICK_S)
            self._waiting_since = began = monotonic()
            quotes = [self._quote(self.offered + 1 + index, began) for index in range(count)]
            await topic.publish_many(quotes, key=lambda quote: quote.symbol)
            self.offered += count
            self._waiting_since = math.inf
            self.waited += max(0.0, monotonic() - began - TICK_S)
        self.finished = True

    def _quote(self, number: int, now: float) -> Quote:
        symbol = random.choice(SYMBOLS)
        self._prices[symbol] *= random.gauss(1, 0.0005)
        return Quote(number, symbol, round(self._prices[symbol], 2), now)
