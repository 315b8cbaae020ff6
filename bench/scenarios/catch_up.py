"""A receiver far behind catches up from the spool, and live receivers must not feel it."""

from bench import generator
from bench.scenario import Figures, Scenario, Target, figure
from bench.servers import running

BACKLOG, SIZE = 1_000_000, 1000
LIVE, RATE = 10, 10_000
TIMEOUT_S = 60


def catch_up() -> Figures:
    with running("seawall") as server:
        found = generator.run(
            server, "native", readers=LIVE, stalled=1, backlog=BACKLOG, size=SIZE, rate=RATE, seconds=TIMEOUT_S
        )
        shown = ["p99 ms", "worst ms", "missing", "misordered", "missing for stalled"]
        return {"catch-up s": found["seconds"], "peak MB": server.peak_mb()} | {name: found[name] for name in shown}


SCENARIO = Scenario(
    "catch-up",
    f"A native receiver that is 1 GB behind reads as fast as it can, while {LIVE} live ones take {RATE:,} messages of "
    "1 KB a second from the same topic. Latency is theirs, until it has caught up.",
    {"seawall": catch_up},
    [
        Target("the live receivers' p99, ms", figure("p99 ms"), "under", 50),
        Target("seconds to catch up", figure("catch-up s"), "under", TIMEOUT_S),
    ],
)
