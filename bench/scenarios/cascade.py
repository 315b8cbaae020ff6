"""Three servers behind HAProxy, at 90% of their capacity. One is killed, and later replaced."""

import asyncio
import contextlib
import statistics
from pathlib import Path

import uvloop

from bench import apps
from bench.chart import chart
from bench.http_load import offer
from bench.machine import program
from bench.scenario import Figures, Scenario, Target, each, figure
from bench.servers import free_port, started

ROOT = Path(__file__).parents[2]
PICTURE = ROOT / "bench" / "results" / "cascade.svg"
CAPACITY, RATE, KILL, REPLACE, END = 50, 135, 15, 35, 60

_curves: dict[str, list[int]] = {}


def cascade(name: str) -> Figures:
    gated = name == "seawall"
    ports = {variable: free_port() for variable in ("FRONT", "A", "B", "C", "A_AGENT", "B_AGENT", "C_AGENT")}

    def server(letter: str):
        return apps.serving("pool-200ms", gated, ports[letter], ports[f"{letter}_AGENT"])

    async def run(victim: contextlib.ExitStack):
        load = asyncio.create_task(offer(ports["FRONT"], RATE, END, 1))
        await asyncio.sleep(KILL)
        victim.close()
        await asyncio.sleep(REPLACE - KILL)
        await asyncio.to_thread(victim.enter_context, server("C"))
        return await load

    variables = [f"{variable}={port}" for variable, port in ports.items()]
    haproxy = ["env", *variables, program("haproxy"), "-db", "-f", str(ROOT / "examples" / "haproxy.cfg")]
    with server("A"), server("B"), contextlib.ExitStack() as victim:
        victim.enter_context(server("C"))
        with started(haproxy, ports["FRONT"]):
            answers = uvloop.run(run(victim))

    curve = _curves["gated" if gated else "ungated"] = [0] * END
    for answer in answers:
        curve[int(answer.due)] += answer.status == 200
    PICTURE.parent.mkdir(exist_ok=True)
    events = {KILL: "one is killed", REPLACE: "its replacement starts"}
    PICTURE.write_text(chart(f"Requests served within a second, of {RATE} a second", _curves, events, 175, 25))
    last = [answer.status == 200 for answer in answers if answer.due > END - 10]
    return {
        "served before": statistics.mean(answer.status == 200 for answer in answers if answer.due < KILL),
        "of the survivors' capacity": statistics.mean(curve[KILL:REPLACE]) / (2 * CAPACITY),
        "worst 3 s as it rejoins": min(sum(curve[at : at + 3]) for at in range(REPLACE, END - 3)) / (6 * CAPACITY),
        "served at the end": statistics.mean(last),
    }


SCENARIO = Scenario(
    "cascade",
    f"Three servers of gate-pool run behind examples/haproxy.cfg at 90% of capacity. One is killed at {KILL} s and "
    f"replaced at {REPLACE} s. The curves are drawn in {PICTURE.relative_to(ROOT)}.",
    each(["seawall", "ungated"], cascade),
    [
        Target("share of the survivors' capacity", figure("of the survivors' capacity"), "at least", 0.85),
        Target("the same, ungated", figure("of the survivors' capacity", "ungated"), "under", 0.25),
        Target("the same, in the worst 3 s as the new one joins", figure("worst 3 s as it rejoins"), "at least", 0.85),
        Target("share served in the last 10 s", figure("served at the end"), "at least", 0.98),
    ],
)
