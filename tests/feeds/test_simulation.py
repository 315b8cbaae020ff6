"""Set SIMULATION_SEEDS for a longer run, or SIMULATION_SEED to repeat one."""

import os
from collections import Counter

from tests.feeds.simulation.world import World


def test_every_event_is_accounted_for_under_stalls_pauses_disconnects_restarts_and_budgets():
    one = os.environ.get("SIMULATION_SEED")
    seen = Counter()
    for seed in [int(one)] if one else range(int(os.environ.get("SIMULATION_SEEDS", 150))):
        try:
            world = World(seed)
            world.run(steps=200)
        except Exception as error:
            error.add_note(f"SIMULATION_SEED={seed}")
            raise
        seen += world.seen
    assert one or all(seen[case] > 20 for case in ("slow", "paused", "live", "cut off", "conflated", "lost")), seen
