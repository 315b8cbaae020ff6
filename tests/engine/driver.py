"""Drives an engine as a node does, and keeps what it hears."""

import asyncio
from collections import defaultdict

from seawall.engine import contract as ops
from seawall.engine.embedded import Bounds, EmbeddedEngine

ROOMY = {"max_memory": 1 << 30, "log_bytes": 1 << 30, "history_bytes": 1 << 30, "history_age": 3600, "spool_age": 3600}
TOPIC = (ops.TOPICS, b"t")


class Driver:
    def __init__(self, engine):
        self.engine = engine
        self.heard = defaultdict(list)
        self.floors = {}
        self.closed = False
        engine.start(self)

    def appended(self, log, epoch, record):
        events = zip(record.keys, record.values, strict=True)
        self.heard[log] += [(number, *event) for number, event in enumerate(events, record.after + 1)]

    def trimmed(self, log, floor, offset):
        self.floors[log] = floor

    async def write(self, *batch):
        return await self._submit(self.engine.write, batch)

    async def read(self, *batch):
        return await self._submit(self.engine.read, batch)

    async def _submit(self, submit, batch):
        """The results, or the only one."""
        answer = asyncio.get_running_loop().create_future()
        submit(batch, answer.set_result)
        return (await answer)[0] if len(batch) == 1 else await answer

    async def contents(self, db=0):
        page = await self.read(ops.Scan(db, None, 0, 0))
        return dict(zip(page.keys, page.values, strict=True))

    async def messages(self, log=TOPIC):
        """What the log holds, by number."""
        extent, found = await self.write(ops.Follow(log)), {}
        after = extent.floor
        while after < extent.head:
            record = await self.read(ops.Read(log, after, 100_000))
            found |= dict(enumerate(getattr(record, "values", ()), record.after + 1))
            after = record.after + len(getattr(record, "values", ()))
        return found

    async def close(self):
        if not self.closed:
            self.closed = True
            await self.engine.close()


def embedded(folder, **bounds):
    return Driver(EmbeddedEngine(folder, Bounds(**ROOMY | bounds)))
