"""The time from a stalled receiver's passing a threshold to the arrival of its alert.

Each threshold is tried with the others out of reach. One burst fills the receiver's buffers and passes the thresholds
of events and bytes, and the clock starts before it is published: any error is against the node.
"""

import asyncio
import contextlib
import statistics
from time import monotonic

import uvloop

import seawall
from bench.payloads import numbered
from bench.scenario import Figures, Results, Scenario, Target
from bench.servers import Server, running
from bench.stalls import Stall, audit, stalled
from seawall.events import ALERTS, Alert

RECEIVERS = 10
STAGGER = 0.043  # so that they stall at different points between the node's checks
BURST, SIZE = 2000, 1000
TIMEOUT_S = 5

OUT_OF_REACH = {"slow_after": "1h", "slow_send": "1h", "slow_events": "1000000000", "slow_bytes": "100GB"}
# Each setting's value, and the seconds after the burst at which a receiver passes it.
THRESHOLDS = {"slow_after": ("1s", 1), "slow_send": ("0.5s", 0.5), "slow_events": ("1000", 0), "slow_bytes": ("1MB", 0)}


def flagging(setting: str) -> Figures:
    value, passed_after = THRESHOLDS[setting]
    flags = [f"--{name.replace('_', '-')}={text}" for name, text in (OUT_OF_REACH | {setting: value}).items()]
    with running("seawall", flags=flags) as server:
        return uvloop.run(_stall_and_listen(server, passed_after))


async def _stall_and_listen(server: Server, passed_after: float) -> Figures:
    stalls = [Stall(f"stalled-{n}", f"topic-{n}", "spool", reads_socket=n % 2 == 0) for n in range(RECEIVERS)]
    burst = [numbered(n, SIZE) for n in range(BURST)]
    passed: dict[str, float] = {}
    flagged: dict[str, float] = {}

    async def listen() -> None:
        async for message in alerts:
            if message.value.receiver.state == "slow":
                flagged.setdefault(message.value.receiver.name, monotonic())
            if all(stall.name in flagged for stall in stalls):
                return

    async with stalled(server, stalls) as feeds, seawall.connect(server.url) as fabric:
        alerts = await fabric.topic(ALERTS, type=Alert).subscribe()
        listening = asyncio.create_task(listen())
        for stall in stalls:
            passed[stall.name] = monotonic() + passed_after
            await fabric.topic(stall.topic, type=bytes).publish_many(burst)
            await asyncio.sleep(STAGGER)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(listening, TIMEOUT_S)
        delays = [flagged.get(name, monotonic()) - when for name, when in passed.items()]
        return {
            "median s": statistics.median(delays),
            "worst s": max(delays),
            "unflagged": len(passed.keys() - flagged.keys()),
            "flagged early": sum(delay < 0 for delay in delays),
        } | await audit(feeds, BURST)


def _worst(results: Results) -> float:
    return max(figures["worst s"] for figures in results.values())


SCENARIO = Scenario(
    "flagging",
    f"{RECEIVERS} native receivers stall in turn, half with the application not reading and half with the socket not "
    f"read. The time is from passing a threshold to the alert on `{ALERTS}`.",
    {f"seawall, {name} {value}": lambda name=name: flagging(name) for name, (value, _) in THRESHOLDS.items()},
    [Target("the slowest alert, s", _worst, "under", 1)],
)
