"""How long to wait before trying again, and how often to try."""

import random

FIRST_S = 0.25
CAP_S = 3.0

jitter = random.SystemRandom()
"""The source of all jitter. A seeded or forked generator would give a whole fleet the same delays."""


def doubled(attempt: int, first: float, cap: float) -> float:
    """Exponential backoff, in seconds: `first` for attempt 0, and twice as long for each later one, up to `cap`."""
    return min(cap, first * (1 << min(attempt, 32)))


def delay(attempt: int, first: float = FIRST_S, cap: float = CAP_S, rng: random.Random = jitter) -> float:
    """Backoff with full jitter, in seconds, so that clients that were dropped together do not return together."""
    return rng.uniform(0, doubled(attempt, first, cap))


class RetryBudget:
    """Limits how often a client sends its unanswered requests again after losing a connection.

    Each time costs one token. Answers earn tokens back, and so, slowly, does time. One node's death thus fails no call,
    while a request that crashes each node it reaches is not passed round them all.
    """

    FULL = 10.0
    PER_ANSWER = 0.1
    PER_SECOND = 0.2

    def __init__(self, now: float) -> None:
        self.answers = 0
        """The answers received since `spend` was last called. The session counts them."""
        self._left, self._spent_at = self.FULL, now

    def spend(self, now: float) -> bool:
        """Takes one token, and returns whether there was one."""
        earned = self.answers * self.PER_ANSWER + (now - self._spent_at) * self.PER_SECOND
        self._left, self._spent_at, self.answers = min(self.FULL, self._left + earned), now, 0
        allowed = self._left >= 1
        self._left -= allowed
        return allowed
