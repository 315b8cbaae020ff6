"""How long to wait before trying again, and how often to try."""

import random

FIRST_S = 0.25
CAP_S = 3.0

_random = random.SystemRandom()  # a seeded or forked generator would give a whole fleet the same delays


def delay(attempt: int, first: float = FIRST_S, cap: float = CAP_S, rng: random.Random = _random) -> float:
    """Anywhere from nothing to a limit that doubles, so that clients dropped together never come back together."""
    return rng.uniform(0, min(cap, first * 2 ** min(attempt, 32)))


class RetryBudget:
    """How often a client may send its unanswered requests again. Answers earn that back, and so, slowly, does time.

    So one node's death costs no call, while requests that bring down each node they reach are not passed round.
    """

    FULL = 10.0
    PER_ANSWER = 0.1
    PER_SECOND = 0.2

    def __init__(self, now: float) -> None:
        self.answers = 0
        """Since it was last spent."""
        self._left, self._spent_at = self.FULL, now

    def spend(self, now: float) -> bool:
        earned = self.answers * self.PER_ANSWER + (now - self._spent_at) * self.PER_SECOND
        self._left, self._spent_at, self.answers = min(self.FULL, self._left + earned), now, 0
        allowed = self._left >= 1
        self._left -= allowed
        return allowed
