"""Judges whether each quantity has levelled off: the run's last quarter against the quarter before.

A quarter is taken at its median, which a mob does not move, and a leak does.
"""

from collections import defaultdict
from statistics import median

ALLOWED = {
    # The rise that is put down to chance: so much, and this share of the level.
    "memory, MiB": (1, 0.02),
    "descriptors": (8, 0),
    "threads": (2, 0),
    "tasks": (8, 0),
    "connections": (8, 0),
    "keys": (30, 0.1),
    "data, MiB": (0.1, 0.15),
    "logs, MiB": (2, 0.25),  # they follow the durable receivers that happen to be absent
    "disk, MiB": (2, 0.1),  # all of the data folder but its segments
    "segments, MiB": (12, 0.1),  # they rise and fall by 16 MiB between checkpoints, and a quarter writes about 50
    "segment files": (8, 0),
    "append files, MiB": (6, 0),  # Valkey rewrites each at 8 MiB
}


class Levels:
    def __init__(self, seconds):
        self._seconds = seconds
        self._quarters = defaultdict(lambda: ([], [], [], []))

    def add(self, at, readings):
        for key, value in readings.items():
            self._quarters[key][min(3, int(4 * at / self._seconds))].append(value)

    def faults(self):
        for (owner, quantity), (*_, before, last) in self._quarters.items():
            amount, share = ALLOWED[quantity]
            if not (before and last):
                yield f"{owner}: too few readings of {quantity}"
            elif median(last) > median(before) * (1 + share) + amount:
                yield f"{owner}: {quantity} rose from {median(before):.1f} to {median(last):.1f}"

    def table(self):
        yield f"{'median of each quarter':36}" + "".join(f"{title:>10}" for title in (1, 2, 3, 4, "peak"))
        for key, quarters in sorted(self._quarters.items()):
            cells = [f"{median(each):.1f}" if each else "" for each in quarters]
            cells.append(f"{max(value for each in quarters for value in each):.1f}")
            yield f"{': '.join(key):36}" + "".join(f"{cell:>10}" for cell in cells)
