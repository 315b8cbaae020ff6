"""One writer for each topic and for the watched map, so that what a receiver must get follows from a number."""

import asyncio
import contextlib
from collections import deque

KEYS = 16
TOPICS = "feed.prices", "feed.trades", "feed.orders"
BLOCKED = TOPICS[-1]
BOARD = "board"


def number_of(position):
    return int(position.rsplit("-", 1)[1])


def key_of(number):
    return f"k{number % KEYS}"


def value_of(number):
    """Now and then one takes several datagrams."""
    return {"n": number, "pad": f"{number % 1000:03}" * (3000 if number % 499 == 0 else number % 150)}


class Writer:
    """No write may fail. `sent` is the number of the last that was made, and `acknowledged` of the last answered."""

    def __init__(self, fabric, name):
        self.name, self._fabric, self._rng = name, fabric, fabric.rng(name)
        self.sent = self.acknowledged = 0
        self.stopping = False
        self._holds = 0

    @property
    def idle(self):
        return self.sent == self.acknowledged

    @contextlib.contextmanager
    def held(self):
        """No new write starts, so that a receiver can catch up and be compared exactly."""
        self._holds += 1
        try:
            yield
        finally:
            self._holds -= 1

    async def run(self):
        while not self.stopping:
            if not self._holds:
                await self.write()
            await asyncio.sleep(self._rng.uniform(0.02, 0.18))

    def _numbers(self, count):
        self.sent += count
        return range(self.acknowledged + 1, self.sent + 1)

    def _answered(self):
        self._fabric.counts["writes"] += self.sent - self.acknowledged
        self.acknowledged = self.sent


class Publisher(Writer):
    def __init__(self, fabric, name):
        super().__init__(fabric, name)
        self.positions = deque(maxlen=150)  # the oldest have left the history

    async def write(self):
        values = map(value_of, self._numbers(300 if self._rng.random() < 0.02 else self._rng.randint(1, 30)))
        position = await self._fabric.client.topic(self.name).publish_many(values, key=lambda each: key_of(each["n"]))
        assert number_of(position) == self.sent, f"message {self.sent} is at {position}: one was lost or repeated"
        self.positions.append(position)
        self._answered()


class BoardWriter(Writer):
    """`entries` is what the map must hold once its short-lived keys have expired."""

    def __init__(self, fabric):
        super().__init__(fabric, BOARD)
        self.entries = {}

    async def write(self):
        await asyncio.gather(*map(self._change, self._numbers(self._rng.randint(1, 12))))
        self._answered()

    async def _change(self, number):
        board, key, choice = self._fabric.client.map(BOARD), key_of(number), self._rng.random()
        if choice < 0.05:
            await board.set(f"brief{number}", value_of(number), ttl=0.2)
        elif choice < 0.2:
            was_there = self.entries.pop(key, None) is not None
            assert await board.delete(key) == was_there, f"{key} was lost, or its deletion repeated"
        else:
            self.entries[key] = value_of(number)
            await board.set(key, self.entries[key])
