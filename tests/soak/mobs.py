"""Crowds that connect at one moment. Each member is served or politely refused, and most leave without a goodbye."""

import asyncio

from seawall import Overloaded, Unavailable
from tests.soak import transports
from tests.soak.fabrics import TIMEOUT
from tests.soak.transports import BROKEN, Refused
from tests.soak.writers import BOARD, TOPICS

SIZE = 200


class Mobs:
    def __init__(self, fabric):
        self._fabric, self._rng = fabric, fabric.rng("mobs")
        self._increments = 0

    async def run(self):
        fabric = self._fabric
        members = self._native, self._redis, self._browser, self._reader, self._mute
        pause = 2
        while await fabric.rest(pause):
            node = self._rng.choice(fabric.nodes)
            async with asyncio.timeout(3 * TIMEOUT), asyncio.TaskGroup() as mob:
                for member in self._rng.choices(members, k=SIZE):
                    mob.create_task(self._come(member, node))
            stored = await fabric.client.map("counts").get("mob", 0)
            assert stored == self._increments, f"{self._increments} increments were acknowledged, and {stored} stored"
            fabric.counts["mobs"] += 1
            pause = self._rng.uniform(10, 20)

    async def _come(self, member, node):
        mark = self._fabric.faults.mark
        try:
            await member(node)
        except (Refused, Overloaded):
            self._fabric.counts["refused"] += 1
        except (*BROKEN, Unavailable):
            if not self._fabric.faults.since(mark):
                raise

    async def _native(self, node):
        async with self._fabric.connect() as client:
            await client.map("counts").incr("mob")
            self._increments += 1
            await client.map(BOARD).watch()

    async def _redis(self, node):
        async with transports.redis(node, "mob", "SUBSCRIBE", TOPICS[0]):
            await asyncio.sleep(0.5)

    async def _browser(self, node):
        async with transports.sse(node, f"/watch/{BOARD}", name="mob") as feed:
            await feed.next()

    async def _reader(self, node):
        async with transports.stream(node.http_port) as (reader, writer):
            writer.write(transports.request("/maps/flags/hot"))
            status = (await reader.readuntil(b"\r\n\r\n")).split()[1]
            assert status in (b"200", b"404", b"503"), status

    async def _mute(self, node):
        async with transports.stream(node.port) as (_, writer):
            writer.write(b"*2\r\n$4\r\nAUTH\r\n")
            await asyncio.sleep(0.5)
