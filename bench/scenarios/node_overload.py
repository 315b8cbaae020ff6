"""Python clients offer a node three times what it can do.

One core of clients cannot outrun a node, so a busy process takes most of the node's core.
"""

import asyncio
import collections
import contextlib
import os
import subprocess
import sys
import time

import uvloop

import seawall
from bench.machine import SERVER_CORE
from bench.scenario import Figures, Scenario, Target, figure
from bench.servers import running

CLIENTS, TIMEOUT, SECONDS, KEYS = 20, 1.0, 8, 10
VALUE = bytes(100)


def overload() -> Figures:
    with running("seawall") as server:
        for thread in os.listdir(f"/proc/{server.pid}/task"):
            os.setpriority(os.PRIO_PROCESS, int(thread), 13)
        spin = f"import time\nend = time.monotonic() + {2 * SECONDS + 30}\nwhile time.monotonic() < end: pass"
        neighbour = subprocess.Popen(["taskset", "-c", str(SERVER_CORE), sys.executable, "-c", spin])
        try:
            return uvloop.run(_measure(server.url))
        finally:
            neighbour.kill()
            neighbour.wait()


async def _measure(url: str) -> Figures:
    async with contextlib.AsyncExitStack() as stack:
        maps = [(await stack.enter_async_context(seawall.connect(url))).map("m", type=bytes) for _ in range(CLIENTS)]
        entries = {str(n): VALUE for n in range(KEYS)}

        def call(n: int, timeout: float):
            target = maps[n % CLIENTS]
            return target.set_many(entries, timeout=timeout) if n % 3 else target.get("1", timeout=timeout)

        async def one_after_another(first: int) -> int:
            count = 0
            while time.monotonic() < start + SECONDS:
                await call(first + count * CLIENTS, 30)
                count += 1
            return count

        start = time.monotonic()
        capacity = sum(await asyncio.gather(*map(one_after_another, range(50 * CLIENTS)))) / (time.monotonic() - start)

        outcomes, worst = collections.Counter(), 0.0

        async def timed(n: int) -> None:
            nonlocal worst
            began, outcome = time.monotonic(), "served"
            try:
                await call(n, TIMEOUT)
            except seawall.Error as error:
                outcome = "refused" if isinstance(error, seawall.Overloaded) else "unanswered"
            outcomes[outcome] += 1
            worst = max(worst, time.monotonic() - began)

        made, start = 0, time.monotonic()
        async with asyncio.TaskGroup() as calls:
            while (passed := time.monotonic() - start) < SECONDS:
                for n in range(made, made := min(made + 500, int(3 * capacity * passed))):
                    calls.create_task(timed(n))
                await asyncio.sleep(0.001)
        return {
            "capacity/s": capacity,
            "offered, over capacity": made / SECONDS / capacity,
            "goodput": outcomes["served"] / (time.monotonic() - start) / capacity,
            "refused": outcomes["refused"],
            "unanswered": outcomes["unanswered"],
            "worst s": worst,
        }


SCENARIO = Scenario(
    "node-overload",
    f"{CLIENTS} Python clients make gets and sets, with a timeout of 1 s, at three times a slowed node's capacity.",
    {"seawall": overload},
    [
        Target("offered, over capacity", figure("offered, over capacity"), "at least", 2.9),
        Target("share of capacity served", figure("goodput"), "at least", 0.8),
        Target("the longest call, s", figure("worst s"), "at most", TIMEOUT + 0.05, max),
    ],
)
