"""Loads both fabrics, reads their gauges meanwhile, and reports."""

import asyncio
import logging
from time import monotonic

from seawall import Unavailable
from tests.soak import gauges, visits
from tests.soak.fabrics import TIMEOUT
from tests.soak.levels import Levels
from tests.soak.load import load
from tests.support.waiting import until

READ_EVERY = 2
IN_ANY_RUN = "events", "mobs", "nodes killed"
IN_A_FULL_RUN = (
    *(f"settled: {kind} by {transport}" for kind, transport in visits.KINDS),
    *(f"settled: on_slow {policy}" for policy in visits.POLICIES),
    *("settled: durable", "settled: mirrors", "listings matched", "conflated", "lost", "cut off"),
)


async def soak(fabrics, findings, seconds, must_level):
    logging.getLogger().addHandler(findings)
    levels = Levels(seconds)
    async with asyncio.TaskGroup() as group:
        for fabric in fabrics:
            group.create_task(load(fabric, findings, seconds))
        await _observe(fabrics, findings, levels, seconds)
        # On a busy machine a short run takes longer, rather than leave something out.
        await until(lambda: findings.faults or not any(_omissions(fabrics, IN_ANY_RUN)), 3 * TIMEOUT)
        for fabric in fabrics:
            fabric.ending.set()
    with findings.about("the client at the end"):
        await _leaves_no_task()
    print("", *levels.table(), "", *_counts(fabrics), "", sep="\n")
    if must_level:
        for fault in (*levels.faults(), *_omissions(fabrics, IN_A_FULL_RUN)):
            findings.add(fault)


async def _observe(fabrics, findings, levels, seconds):
    start, minute, latest, client = monotonic(), 1, {}, gauges.Client()
    while (at := monotonic() - start) < seconds and not findings.enough:
        readings = client.read()
        for fabric in fabrics:
            readings |= await _read(fabric, findings)
        levels.add(at, readings)
        latest |= readings
        await asyncio.sleep(min(READ_EVERY, seconds - at))
        if monotonic() - start >= 60 * minute:
            print(_line(minute, fabrics, findings, latest), flush=True)
            minute += 1


async def _leaves_no_task():
    if left := asyncio.all_tasks() - {asyncio.current_task()}:
        _, left = await asyncio.wait(left, timeout=TIMEOUT)
    assert not left, f"these tasks remain: {left}"


async def _read(fabric, findings):
    """Nothing, if a fault is in the way or a Valkey is slow to answer. A quarter with no readings is a fault."""
    mark = fabric.faults.mark
    try:
        return await asyncio.to_thread(gauges.of_fabric, fabric)
    except Exception as error:
        if not (fabric.faults.since(mark) or isinstance(error, Unavailable)):
            findings.add(f"{fabric.name}: its gauges could not be read: {error!r}")
        return {}


def _line(minute, fabrics, findings, readings):
    def held(owner):
        memory, descriptors, tasks = (readings.get((owner, q), 0) for q in ("memory, MiB", "descriptors", "tasks"))
        return f"{owner} {memory:.1f} MiB, {descriptors} fds, {tasks:.0f} tasks"

    events = sum(fabric.counts["events"] for fabric in fabrics)
    owners = *(f"{fabric.name} node" for fabric in fabrics), "client"
    return " | ".join((f"{minute:2} min: {events:,} events, {len(findings.faults)} faults", *map(held, owners)))


def _counts(fabrics):
    yield " " * 36 + "".join(f"{fabric.name:>12}" for fabric in fabrics)
    for name in sorted({name for fabric in fabrics for name in fabric.counts}):
        yield f"{name:36}" + "".join(f"{fabric.counts[name]:12,}" for fabric in fabrics)


def _omissions(fabrics, names):
    """A run that left something out has not passed."""
    for fabric in fabrics:
        for name in (*names, *["primaries killed"] * bool(fabric.cluster)):
            if not fabric.counts[name]:
                yield f"{fabric.name}: the count of {name!r} is 0"
