"""What a watcher's snapshot of a big map costs another client."""

import asyncio
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import uvloop

import seawall
from bench.payloads import number_of, numbered
from bench.resp import Connection, chunks
from bench.scenario import Figures, Scenario, Target, figure
from bench.servers import running
from seawall import Put, Synced

COUNT, SIZE = 1_000_000, 100
PROBE_EVERY = 0.001
TIMEOUT_S = 60


def snapshot() -> Figures:
    # The watcher shares the load's core, so it yields that to the client whose latency is measured.
    watcher = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), os.nice, (19,))
    with watcher, running("seawall") as server, Connection(server.port) as connection:
        watcher.submit(_watch, None).result()
        connection.pipeline(chunks(("SET", f"big:{n}", numbered(n, SIZE)) for n in range(COUNT)))
        until = time.monotonic() + 1
        before = _probe(connection, lambda: time.monotonic() > until)
        watching = watcher.submit(_watch, server.url)
        during = _probe(connection, watching.done)
        figures = {f"{name} before": value for name, value in before.items()} | during
        return figures | {"peak MB": server.peak_mb()} | watching.result()


def _probe(connection: Connection, finished: Callable[[], bool]) -> Figures:
    """Sends each GET when it is due, answered or not, so that a pause is charged for every one that it holds up."""
    waits, sent, start = [], 0, time.monotonic()
    while (sending := not finished()) or len(waits) < sent:
        until_due = start + sent * PROBE_EVERY - time.monotonic()
        if sending and until_due <= 0:
            connection.send("GET", f"big:{sent}")
            sent += 1
        elif not sending or connection.has_reply(until_due):
            if connection.read() != numbered(len(waits), SIZE):
                raise ValueError(f"GET big:{len(waits)} gave a wrong value")
            waits.append(1000 * (time.monotonic() - start - len(waits) * PROBE_EVERY))
    return {"p99 ms": statistics.quantiles(waits, n=100, method="inclusive")[-1], "worst ms": max(waits)}


def _watch(url: str | None) -> Figures:
    """With no URL it only gets the watcher's process started."""
    return uvloop.run(_take_snapshot(url)) if url else {}


async def _take_snapshot(url: str) -> Figures:
    seen, wrong, start = bytearray(COUNT), 0, time.monotonic()
    async with (
        asyncio.timeout(TIMEOUT_S),
        seawall.connect(url) as fabric,
        fabric.map("big", type=bytes).watch() as feed,
    ):
        async for event in feed:
            if isinstance(event, Put):
                number = int(event.key)
                wrong += seen[number] or number_of(event.value) != number
                seen[number] = 1
            elif isinstance(event, Synced):
                break
    return {"snapshot s": time.monotonic() - start, "missing": seen.count(0), "wrong": wrong}


SCENARIO = Scenario(
    "scale-snapshot",
    "One client sends 1,000 GETs a second, before and while a watcher takes a snapshot of a million keys.",
    {"seawall": snapshot},
    [
        Target("the other client's p99, ms", figure("p99 ms"), "under", 10),
        Target("its worst, ms", figure("worst ms"), "under", 50),
    ],
)
