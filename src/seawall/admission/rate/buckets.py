"""Every caller's debt under one limit (GCRA), in a table of bounded size.

A call adds seconds to its caller's debt, time pays it off, and a call that would take it past a ceiling is refused.
A caller is a 64-bit hash, so nobody pays for another's calls. A full table forgives: first those who were never
refused, and of them the smallest debt.

A charge may be a microsecond, and the moment to which it is added may be years from the table's start. A double would
round each such sum the same way, so what it drops is kept beside it and added to the next (compensated summation).
"""

from array import array

WAYS = 16
SLOT_BYTES = 21
MAX_SLOTS = 2**21

ROUNDING_S = 2e-7
"""How far a debt may pass its ceiling. It is above a double's error at ten years, and well below the least charge."""


class Buckets:
    """Charges, ceilings, debts and `now` are all in seconds."""

    def __init__(self, max_slots: int = MAX_SLOTS) -> None:
        self.max_slots = max_slots
        self.clear_at = 0.0
        """When nobody owes anything, on the caller's clock."""
        self._callers = array("q", bytes(8 * WAYS))
        self._paid_at = array("d", bytes(8 * WAYS))
        self._remainders = array("f", bytes(4 * WAYS))
        self._refused = bytearray(WAYS)
        self._mask = 0
        self._time, self._last, self._origin = 0.0, float("inf"), 0.0

    @property
    def size(self) -> int:
        return len(self._callers) * SLOT_BYTES

    def take(self, caller: str | bytes, charge: float, ceiling: float, now: float) -> tuple[bool, float]:
        """Whether the charge was made, and the debt that the caller then has."""
        time, name = self._advance(now), hash(caller)
        slot = self._find(name)
        debt = max(0.0, self._paid_at[slot] - time + self._remainders[slot]) if slot >= 0 else 0.0
        if debt + charge > ceiling + ROUNDING_S:
            if slot >= 0:
                self._refused[slot] = 1
            return False, debt
        if debt:
            before, added = self._paid_at[slot], charge + self._remainders[slot]
        else:
            before, added = time, charge
            slot = slot if slot >= 0 else self._vacancy(name, time)
            self._callers[slot], self._refused[slot] = name, 0
        debt += charge
        self._paid_at[slot] = after = before + added
        self._remainders[slot] = added - (after - before)
        if now + debt > self.clear_at:
            self.clear_at = now + debt
        return True, debt

    def debt(self, caller: str | bytes, now: float) -> float:
        time, slot = self._advance(now), self._find(hash(caller))
        return max(0.0, self._paid_at[slot] - time + self._remainders[slot]) if slot >= 0 else 0.0

    def raise_to(self, caller: str | bytes, debt: float, now: float) -> None:
        if (more := debt - self.debt(caller, now)) > 0:
            self.take(caller, more, debt + 1, now)

    def _advance(self, now: float) -> float:
        """The table's own time, which a clock that jumps back does not move."""
        if now < self._last:
            self._origin = now - self._time
        else:
            self._time = now - self._origin
        self._last = now
        return self._time

    def _find(self, name: int) -> int:
        first = (name & self._mask) * WAYS
        try:
            return self._callers.index(name, first, first + WAYS)
        except ValueError:
            return -1

    def _vacancy(self, name: int, time: float) -> int:
        while True:
            row = name & self._mask
            first = row * WAYS
            paid_at = self._paid_at[first : first + WAYS]
            if (soonest := min(paid_at)) <= time:
                return first + paid_at.index(soonest)
            slots = range(first, first + WAYS)
            for slot in slots:
                if self._callers[slot] & self._mask != row:
                    return slot
            if 2 * len(self._callers) > self.max_slots:
                return min(zip(self._refused[first : first + WAYS], paid_at, slots, strict=True))[2]
            # A copy needs no rehashing, and so no pause. Each entry is then right in one half, and vacant in the other.
            self._callers *= 2
            self._paid_at *= 2
            self._remainders *= 2
            self._refused *= 2
            self._mask = 2 * self._mask + 1
