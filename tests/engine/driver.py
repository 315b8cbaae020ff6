"""Drives an engine as a node does, and keeps what it hears."""

import asyncio
from collections import defaultdict

from seawall.engine import contract as ops
from seawall.engine.embedded import Bounds, EmbeddedEngine
from seawall.engine.valkey.engine import ValkeyEngine
from seawall.engine.valkey.net import address
from tests.support.waiting import TIMEOUT_S

ROOMY = {"max_memory": 1 << 30, "log_bytes": 1 << 30, "history_bytes": 1 << 30, "history_age": 3600, "spool_age": 3600}
TOPIC = (ops.TOPICS, b"t")


class Driver:
    def __init__(self, engine):
        self.engine = engine
        self.heard = defaultdict(list)
        self.heard_by_followers = []
        self.starts = {}
        self.breaks = []
        self.messages_told = []
        self.closed = False
        engine.start(self)

    def appended(self, log, epoch, record):
        events = zip(record.keys, record.values, strict=True)
        self.heard[log] += [(number, *event) for number, event in enumerate(events, record.after + 1)]

    def appended_for(self, follower, record):
        """A test's follower is the id of its log, and has always delivered the record."""
        self.appended(follower, None, record)
        self.heard_by_followers.append(record.after + 1)
        return True

    def expect(self, followers):
        pass

    def trimmed(self, log, start, offset):
        self.starts[log] = start

    def broken(self, log, reason):
        self.breaks.append((log, reason))

    def told(self, message):
        self.messages_told.append(message)

    async def write(self, *batch, timeout=TIMEOUT_S):
        return await self._submit(self.engine.write, batch, timeout)

    async def read(self, *batch, timeout=TIMEOUT_S):
        return await self._submit(self.engine.read, batch, timeout)

    async def _submit(self, submit, batch, timeout):
        """The results, or the only one."""
        answer = asyncio.get_running_loop().create_future()
        submit(list(batch), answer.set_result, timeout)
        return (await answer)[0] if len(batch) == 1 else await answer

    async def contents(self, db=0):
        page = await self.read(ops.Scan(db, None, 0, 0))
        return dict(zip(page.keys, page.values, strict=True))

    async def messages(self, log=TOPIC):
        """What the log holds, by number."""
        extent, found = await self.write(ops.Follow(log)), {}
        after = extent.start
        while after < extent.head:
            record = await self.read(ops.Read(log, after, 100_000))
            found |= dict(enumerate(getattr(record, "values", ()), record.after + 1))
            after = record.after + len(getattr(record, "values", ()))
        return found

    async def close(self):
        if not self.closed:
            self.closed = True
            await self.engine.close()


def embedded(folder, tuning=None, **bounds):
    driver = Driver(EmbeddedEngine(folder, Bounds(**ROOMY | bounds), tuning))
    driver.folder = folder
    return driver


async def on_valkey(url, **asked):
    engine = ValkeyEngine(address.parse(url), 1 << 26)
    await engine.open(asked)
    return Driver(engine)
