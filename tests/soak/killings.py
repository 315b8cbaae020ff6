"""Kills nodes and primaries, one at a time, and starts them again."""

import asyncio
import itertools
from time import monotonic

from tests.chaos.faults import Faults
from tests.soak.fabrics import TIMEOUT
from tests.support.waiting import until


def check_log(node):
    log = node.log
    starts = [at for word in ("Traceback", "ERROR") if (at := log.find(word)) >= 0]
    assert not starts, f"a node logged: {log[max(0, min(starts) - 200) :][:3000]}"


class Killings:
    def __init__(self, fabric, writers, seconds):
        self._fabric, self._writers, self._seconds = fabric, writers.values(), seconds
        self._rng = fabric.rng("killings")

    async def run(self):
        """A restart would hide a leak, so the embedded node is spared after the first third."""
        fabric, pause = self._fabric, min(40, self._seconds / 8)
        end = monotonic() + (self._seconds if fabric.cluster else self._seconds / 3)
        for strike in itertools.cycle((self._primary, self._node) if fabric.cluster else (self._node,)):
            goes_on = await fabric.rest(pause * self._rng.uniform(0.5, 1.5))
            if not goes_on or (monotonic() > end and fabric.counts["nodes killed"]):
                return
            with fabric.faults.one():
                await strike()

    async def makes_progress(self):
        goals = {writer: writer.acknowledged for writer in self._writers}
        await until(lambda: all(each.idle or each.acknowledged > goal for each, goal in goals.items()), TIMEOUT)

    async def _primary(self):
        await Faults(self._fabric.cluster, self, self._rng).strike("primary-killed")
        self._fabric.counts["primaries killed"] += 1

    async def _node(self):
        node = self._fabric.nodes[-1]
        with self._fabric.kills[node].one():
            assert node.process.poll() is None, f"a node ended by itself: {node.log[-3000:]}"
            node.kill()
            try:
                check_log(node)
            finally:
                await asyncio.to_thread(node.start)
        self._fabric.counts["nodes killed"] += 1
