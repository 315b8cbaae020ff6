"""The placement planner on a large cluster."""

import random
import subprocess
import sys
import time

from bench.scenario import Figures, Scenario, Target, figure
from seawall.cluster.placement.model import Host, Place, Problem, Shard, score
from seawall.cluster.placement.planner import plan

SHARDS, HOSTS, COPIES = 1000, 100, 3


def command(zones: int) -> Figures:
    hosts = ",".join(f"h{n}/z{n % zones}" if zones else f"h{n}" for n in range(HOSTS))
    flags = ["--hosts", hosts, "--shards", str(SHARDS), "--replicas", str(COPIES - 1), "--json"]
    start = time.monotonic()
    printed = subprocess.check_output([sys.executable, "-m", "seawall", "cluster", "plan", *flags])
    return {"seconds": time.monotonic() - start, "wrong": not printed.strip().endswith(b'"breaches":[]}')}


def repair() -> Figures:
    rng, hosts, shards = random.Random(1), [Host(f"h{n}", f"z{n % 3}") for n in range(HOSTS)], []
    for _ in range(SHARDS):
        primary, *replicas = (host.name for host in rng.sample(hosts[: HOSTS * 9 // 10], COPIES))
        pinned = rng.choice(hosts[:5]).name if rng.random() < 0.1 else None
        load, size = rng.paretovariate(1.5) / 100, int(rng.paretovariate(1.5) * 1e9)
        shards.append(Shard(COPIES, Place(primary, tuple(replicas)), pinned, load, size))
    start = time.monotonic()
    places = plan(problem := Problem(hosts, shards))
    return {"seconds": time.monotonic() - start, "wrong": sum(score(problem, places)[:4])}


_SUBJECTS = {"seawall": lambda: command(0), "seawall, three zones": lambda: command(3), "seawall, a repair": repair}

SCENARIO = Scenario(
    "planning",
    f"`seawall cluster plan` places {SHARDS:,} shards of {COPIES} copies on {HOSTS} hosts. In the repair they start at "
    "random in three zones, with ten hosts empty, a tenth of the shards reserved, and skewed loads and sizes.",
    _SUBJECTS,
    [Target(f"{name}: seconds", figure("seconds", name), "at most", 5) for name in _SUBJECTS],
)
