"""Credit-based flow control for one receiver."""

# mypyc: compile

from typing import Final, final

from mypy_extensions import mypyc_attr

from seawall.base.limits import MAX_UNTAKEN_BYTES, MAX_WINDOW
from seawall.errors import Invalid

_MERGE_WITHIN_US: Final = 50_000
_MERGE_BELOW_BYTES: Final = 32 * 1024
_FEW_FLIGHTS: Final = 32


@final
@mypyc_attr(acyclic=True)
class _Flight:
    """Items that were sent together and are not yet taken.

    For events, `stamp` is the first one's. For snapshot entries and notices it is 0.
    """

    __slots__ = ("count", "size", "stamp")

    def __init__(self, count: int, size: int, stamp: int) -> None:
        self.count, self.size, self.stamp = count, size, stamp


@final
@mypyc_attr(acyclic=True)
class Window:
    """A receiver's credit, and the items that it has been sent but has not yet handed to its application.

    An item is an event, a snapshot entry or a notice. Sends that are small and close in time are recorded as one
    flight, which bounds the memory and makes `oldest` approximate.
    """

    __slots__ = (
        "_flights",
        "_limit",
        "_sent",
        "_taken",
        "credit",
        "events",
        "full_since",
        "last_wait",
        "moved",
        "size",
        "stale",
        "wait_ended",
    )

    def __init__(self, credit: int) -> None:
        self.credit = self._limit = min(credit, MAX_WINDOW)
        """`credit` is how many items may be sent now, and `_limit` how far `_sent` may go."""
        self.events = 0
        """How many events are not yet taken."""
        self.size = 0
        """The weight in bytes of all the items that are not yet taken."""
        self.stale = 0
        """The events that the client discarded for their age."""
        self.full_since = 0
        """The stamp at which it began to wait for credit, or 0 if it has some."""
        self.wait_ended = self.last_wait = 0
        """`last_wait` is for how many microseconds it waited for credit before `wait_ended`."""
        self.moved = 0
        """The stamp of the last progress: when the client took an item, or was sent one with none outstanding."""
        self._sent = self._taken = 0
        self._flights: list[_Flight] = []

    @property
    def oldest(self) -> int | None:
        """The time of the oldest event not yet taken, or a little before."""
        return next((flight.stamp for flight in self._flights if flight.stamp), None)

    @property
    def holds_notices(self) -> bool:
        """Whether anything other than events is not yet taken."""
        return any(not flight.stamp for flight in self._flights)

    @property
    def holds_entries(self) -> bool:
        return any(flight.size and not flight.stamp for flight in self._flights)

    @property
    def empty(self) -> bool:
        return not self._flights

    def spend(self, count: int, size: int, stamp: int, now: int) -> None:
        """Records that `count` items of weight `size` were sent. `stamp` is the first event's, or 0 for other items."""
        self._sent += count
        self.size += size
        if stamp:
            self.events += count
        if not (flights := self._flights):
            self.moved = now
        if (
            flights
            and (last := flights[-1]).size + size < _MERGE_BELOW_BYTES
            and (last.stamp == 0) == (stamp == 0)
            and (stamp - last.stamp < _MERGE_WITHIN_US or len(flights) >= _FEW_FLIGHTS)
        ):
            last.count += count
            last.size += size
        else:
            flights.append(_Flight(count, size, stamp))
        self.credit = self._limit - self._sent if self.size < MAX_UNTAKEN_BYTES else 0
        if self.credit <= 0:
            self.full_since = now

    def grant(self, taken: int, window: int, stale: int, now: int) -> None:
        """Takes a report from the client. Raises `Invalid` if it does not fit what was sent.

        Since the subscription began, the client has taken `taken` items, and discarded `stale` of those as too old. It
        has room for `window` more.
        """
        if not self._taken <= taken <= self._sent or not 0 <= stale - self.stale <= taken - self._taken:
            raise Invalid(f"credit for {taken} items, {stale} of them stale, does not fit the {self._sent} sent")
        newly = taken - self._taken
        if newly:
            self.moved = now
        if newly and self.full_since:
            self.last_wait, self.wait_ended, self.full_since = now - self.full_since, now, now
        landed = 0
        while newly:
            flight = self._flights[landed]
            count = min(newly, flight.count)
            size = flight.size * count // flight.count
            flight.count -= count
            flight.size -= size
            self.size -= size
            self.events -= count if flight.stamp else 0
            newly -= count
            if not flight.count:
                landed += 1
        if landed:
            self._flights = self._flights[landed:]
        self._taken, self._limit, self.stale = taken, taken + min(window, MAX_WINDOW), stale
        self.credit = self._limit - self._sent if self.size < MAX_UNTAKEN_BYTES else 0
        self.full_since = 0 if self.credit > 0 else self.full_since or now
