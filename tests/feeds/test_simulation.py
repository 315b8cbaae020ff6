"""Set SIMULATION_SEEDS for a longer run, or SIMULATION_SEED to repeat one."""

import os
from collections import Counter

from tests.feeds.simulation.world import HerdWorld, World


def simulate(kind, seeds, cases):
    """Runs worlds of this kind, which check themselves. Each of the `cases` must have come up often."""
    one = os.environ.get("SIMULATION_SEED")
    seen = Counter()
    for seed in [int(one)] if one else range(int(os.environ.get("SIMULATION_SEEDS", seeds))):
        try:
            world = kind(seed)
            world.run(steps=200)
        except Exception as error:
            error.add_note(f"SIMULATION_SEED={seed}")
            raise
        seen += world.seen
    assert one or all(seen[case] > seeds / 7.5 for case in cases), seen


def test_every_event_is_accounted_for_under_stalls_pauses_disconnects_restarts_and_budgets():
    simulate(World, 150, ("slow", "paused", "live", "cut off", "conflated", "lost"))


def test_watchers_that_share_snapshots_of_a_changing_map_each_end_right_and_never_go_back():
    simulate(HerdWorld, 40, ("in line", "pages shared", "page read again"))
