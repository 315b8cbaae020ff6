"""What 1,000 stalled native receivers cost the healthy ones, and the node's memory."""

import asyncio
import itertools
from collections.abc import Callable

import uvloop

import seawall
from bench import generator
from bench.payloads import numbered
from bench.scenario import Figures, Scenario, Target, figure, ratio
from bench.servers import Server, running
from bench.stalls import Stall, audit, stalled

STALLED, HEALTHY = 1000, 100
KEYS = 1000
SECONDS = 10
KINDS = list(itertools.product(["spool", "conflate", "drop", "disconnect"], [True, False]))

PER_TOPIC, PER_PUBLISH, SIZE = 500, 50, 1000


def one_topic(count: int) -> Figures:
    async def run(server: Server) -> Figures:
        async with stalled(server, _mix(count, lambda n: generator.TOPIC)) as feeds:
            cpu = server.cpu_seconds()
            found = await asyncio.to_thread(
                generator.run, server, "native", readers=HEALTHY, keys=KEYS, seconds=SECONDS
            )
            busy = 100 * (server.cpu_seconds() - cpu) / SECONDS
            async with seawall.connect(server.url) as fabric:
                slow = {receiver.name for receiver in await fabric.receivers() if receiver.state == "slow"}
            one_of_each_kind = dict(itertools.islice(feeds.items(), len(KINDS)))
            faults = await audit(one_of_each_kind, found["sent"], KEYS)
            return {
                "deliveries/s": found["deliveries/s"],
                "p99 ms": found["p99 ms"],
                "node busy %": busy,
                "peak MB": server.peak_mb(),
                **{fault: found[fault] + number for fault, number in faults.items()},
                "unflagged": sum(stall.name not in slow for stall in feeds if stall.policy != "disconnect"),
            }

    with running("seawall") as server:
        return uvloop.run(run(server))


def a_topic_each() -> Figures:
    async def run(server: Server) -> Figures:
        async with stalled(server, _mix(STALLED, "topic-{}".format)) as feeds, seawall.connect(server.url) as fabric:
            topics = [fabric.topic(stall.topic, type=bytes) for stall in feeds]
            for first in range(0, PER_TOPIC, PER_PUBLISH):
                values = [numbered(n, SIZE) for n in range(first, first + PER_PUBLISH)]
                for topic in topics:
                    await topic.publish_many(values)
            while_stalled = server.peak_mb()
            faults = await audit(feeds, PER_TOPIC)
            return {"peak MB while stalled": while_stalled, "peak MB": server.peak_mb()} | faults

    with running("seawall") as server:
        return uvloop.run(run(server))


def _mix(count: int, topic: Callable[[int], str]) -> list[Stall]:
    return [Stall(f"stalled-{n}", topic(n), *KINDS[n % len(KINDS)]) for n in range(count)]


SCENARIOS = [
    Scenario(
        "stalled-mix",
        f"{HEALTHY} native receivers take messages of 100 B, over {KEYS:,} keys, as fast as they can, for {SECONDS} s. "
        "Beside them, from the start, "
        f"{STALLED:,} stall: spool, conflate, drop and disconnect in equal parts, half with the application not "
        "reading and half with the socket not read. Then one of each kind reads again.",
        {"seawall, none stalled": lambda: one_topic(0), "seawall": lambda: one_topic(STALLED)},
        [
            Target(
                "deliveries/s over those with none", ratio("deliveries/s", "seawall, none stalled"), "at least", 0.9
            ),
            Target("peak MB", figure("peak MB"), "under", 200),
        ],
    ),
    Scenario(
        "stalled-topics",
        f"The same {STALLED:,} stall on a topic each, while {STALLED * PER_TOPIC * SIZE // 10**6} MB is published. "
        "Then they all read again at once.",
        {"seawall": a_topic_each},
        [Target("peak MB", figure("peak MB"), "under", 200)],
    ),
]
