"""Ten million callers under one limit, on a simulated clock."""

import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor

from bench.scenario import Figures, Scenario, Target, figure
from bench.servers import Server
from seawall.admission.rate.buckets import Buckets

CALLERS, SECONDS, CALLS, PERIOD = 10_000_000, 600, 100, 60


def simulate(calls_each: int) -> Figures:
    me, interval = Server(0, os.getpid()), PERIOD / CALLS
    before, buckets, start = me.peak_mb(), Buckets(), time.monotonic()
    refused = greedy = 0
    for n in range(CALLERS):
        now = n * SECONDS / CALLERS
        refused += not buckets.take(f"caller-{n}", calls_each * interval, PERIOD, now)[0]
        if n % 1000 == 0:
            greedy += buckets.take("greedy", interval, PERIOD, now)[0]
    return {
        "MB": me.peak_mb() - before,
        "innocents refused": refused,
        "calls over the limit": max(0, greedy - CALLS - SECONDS / interval),
        "µs a call": (time.monotonic() - start) / CALLERS * 1e6,
    }


def in_a_new_process(calls_each: int) -> Figures:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(simulate, calls_each).result()


_SUBJECTS = {"seawall, one call each": 1, "seawall, 100 at once": CALLS}

SCENARIO = Scenario(
    "callers",
    "Ten million callers come once each in ten simulated minutes, under 100/min. One more asks ten times too often.",
    {name: lambda calls=calls: in_a_new_process(calls) for name, calls in _SUBJECTS.items()},
    [
        Target(f"{name}: {label}", figure(label, name), "at most", bound, max)
        for name in _SUBJECTS
        for label, bound in (("MB", 64), ("innocents refused", 0), ("calls over the limit", 0))
    ],
)
