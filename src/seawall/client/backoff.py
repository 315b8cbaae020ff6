"""How long to wait before trying again."""

import random

FIRST = 0.25
CAP = 3.0

_random = random.SystemRandom()  # a seeded or forked generator would give a whole fleet the same delays


def delay(attempt: int, first: float = FIRST, cap: float = CAP, rng: random.Random = _random) -> float:
    """Anywhere from nothing to a limit that doubles, so that clients dropped together never come back together."""
    return rng.uniform(0, min(cap, first * 2 ** min(attempt, 32)))
