"""Messages that have come by datagram, and that the inbox has no room for yet.

The node never waits for a UDP receiver, so the receiver's policy is applied here. The inbox gets the same pushes, under
the same credit, as a node would send it over TCP.
"""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from seawall.base.limits import MAX_UNTAKEN_BYTES, MIB
from seawall.base.quantities import format_size
from seawall.base.records import EVENT_OVERHEAD_BYTES, weight
from seawall.errors import TooSlow
from seawall.events import Policy
from seawall.feeds.policies import POLICIES
from seawall.feeds.window import Window
from seawall.wire.udp.recovery import Hole, Run

MAX_BYTES = 32 * MIB
MAX_ITEMS = 32_768
_JOINED = 64
CONFLATE_AFTER_S = 0.5


class Tally(NamedTuple):
    """The counts that a client reports to its node.

    `passed` messages were delivered, conflated or lost. `oldest` is the stamp of the first one waiting, or 0.
    """

    passed: int = 0
    conflated: int = 0
    lost: int = 0
    oldest: int = 0

    def since(self, before: "Tally") -> "Tally":
        return Tally(
            self.passed - before.passed, self.conflated - before.conflated, self.lost - before.lost, self.oldest
        )


class Backlog:
    """A bounded queue of runs and holes between `Recovery` and the inbox. It outlives a connection."""

    def __init__(self, policy: Policy, max_lag: int, head: int, after: int, push: Callable[[list[Any]], None]) -> None:
        self.paused = False
        self.after = after
        """The number of the last message that it has received, or been told is lost."""
        self.skew = 0.0
        """How many seconds the node's clock is ahead of the client's, going by the datagrams' stamps."""
        self._push = push
        self._window = Window(0)
        self._items: deque[Run | Hole] = deque()
        self._count = self._size = 0
        self._offered = self._conflated = self._lost = 0
        self._since = 0.0  # when it was last empty
        self._round = 0  # items at the front that are not conflated again, or a hot key would starve
        self._conflate_at = 0
        self.use_effective_options(policy, max_lag, head)

    def use_effective_options(self, policy: Policy, max_lag: int, head: int) -> None:
        """Takes the options of a subscription that was made when the feed ended at `head`.

        Under `disconnect`, the messages up to `head` are its grace: they do not count as lag until it has caught up.
        """
        self._policy, self._head = POLICIES[policy](max_lag), head
        self._grace = self._count + head - self.after

    @property
    def tally(self) -> Tally:
        window = self._window
        oldest = window.oldest or next((item.stamps[0] for item in self._items if isinstance(item, Run)), 0)
        return Tally(self._offered - self.waiting, self._conflated, self._lost + window.stale, oldest)

    @property
    def waiting(self) -> int:
        """How many messages are here or in the inbox."""
        return self._count + self._window.events

    def add(self, items: list[Run | Hole], now: float) -> None:
        """Queues what has arrived, hands over what it can, and applies the policy.

        Raises `TooSlow` under `disconnect`.
        """
        if not self._items:
            self._since = now
            if self.after >= self._head:
                self._grace = 0
        for item in items:
            if isinstance(item, Hole):
                self._offered += item.count or 0
                self._lost += item.count or 0
                self.after = item.after
            else:
                self._offered += len(item.values)
                self.after = item.numbers[-1]
                self._count += len(item.values)
                self._size += weight(item.keys, item.values)
            self._append(item)
        self.hand_over(now)
        if self._items:
            self._apply_policy(now)

    def grant(self, taken: int, window: int, stale: int, now: float) -> None:
        self._window.grant(taken, window, stale, 0)
        self.hand_over(now)

    def hand_over(self, now: float) -> None:
        """Pushes items to the inbox while there is credit."""
        items, window, stamp = self._items, self._window, int((now + self.skew) * 1e6)
        while items and window.credit > 0 and not self.paused:
            if not self._round and self._conflating(now):
                self._conflate()
                self._round, self._conflate_at = len(items), 0
            if isinstance(hole := items[0], Hole):
                self._pop()
                window.spend(1, 0, 0, stamp)
                self._push([b"loss", 0, hole.count, hole.after, hole.reason.encode()])
                continue
            run, size = self._cut(window.credit, MAX_UNTAKEN_BYTES)
            flat: list[Any] = [None] * (3 * len(run.values))
            flat[::3], flat[1::3], flat[2::3] = run.stamps, run.keys, run.values
            window.spend(len(run.values), size, run.stamps[0], stamp)
            self._push([b"events", 0, stamp, run.numbers, flat])

    def _apply_policy(self, now: float) -> None:
        if self._count >= self._conflate_at and self._conflating(now):
            self._conflate()
        elif self._policy.limits_lag and self._excess() > 0:
            self._shed(self._excess, self._policy.reason)
        if self._size > MAX_BYTES or len(self._items) > MAX_ITEMS:
            self._shed(self._past_bounds, f"its client had no room for more than {format_size(MAX_BYTES)}")

    def _excess(self) -> int:
        return self._policy.excess(self._count, self._count, self._grace)

    def _past_bounds(self) -> int:
        """About how many messages must be dropped to meet `MAX_BYTES` and `MAX_ITEMS`. The newest always stays."""
        over_bytes = self._size - MAX_BYTES
        too_many = over_bytes * self._count // max(self._size, EVENT_OVERHEAD_BYTES) + (over_bytes > 0)
        return min(max(too_many, len(self._items) > MAX_ITEMS), self._count - 1)

    def _shed(self, excess: Callable[[], int], reason: str) -> None:
        """Drops the oldest messages until `excess` is 0. One hole replaces them and the holes among them."""
        hole = Hole(0, 0, reason)
        while (count := excess()) > 0:
            if self._policy.disconnects:
                raise TooSlow(f"the receiver fell {self._count:,} events behind: {reason}")
            if isinstance(first := self._items[0], Hole):
                self._pop()
                hole = _joined(hole, first)
            else:
                run, _ = self._cut(count, self._size)
                self._lost += len(run.values)
                hole = _joined(hole, Hole(len(run.values), run.numbers[-1], reason))
        if hole.count != 0:
            self._items.appendleft(hole)
            self._round += bool(self._round)

    def _conflating(self, now: float) -> bool:
        return self._policy.conflates and (
            self.paused or now - self._since > CONFLATE_AFTER_S or self._size > MAX_BYTES or self._excess() > 0
        )

    def _conflate(self) -> None:
        """Keeps only the newest message of each key.

        It runs again when they have doubled, or sooner if they are large.
        """
        items = [self._items.pop() for _ in range(len(self._items) - self._round)][::-1]
        newest: dict[bytes | None, int] = {}
        for run in items:
            if isinstance(run, Run):
                newest.update(zip(run.keys, run.numbers, strict=True))
        for item in items:
            if isinstance(item, Hole):
                self._append(item)
                continue
            places = [at for at, key in enumerate(item.keys) if newest[key] == item.numbers[at]]
            columns: list[Any] = [item.numbers, item.stamps, item.keys, item.values]
            run = Run(*([column[at] for at in places] for column in columns))
            self._count -= len(item.values) - len(places)
            self._conflated += len(item.values) - len(places)
            self._size -= weight(item.keys, item.values) - weight(run.keys, run.values)
            if places:
                self._append(run)
        self._conflate_at = 2 * self._count if self._size < MAX_BYTES // 2 else self._count * 9 // 8

    def _append(self, item: Run | Hole) -> None:
        """Appends an item, merging it with the last if both are holes or the last is a short run."""
        last = self._items[-1] if len(self._items) > self._round else None
        if isinstance(last, Hole) and isinstance(item, Hole):
            self._items[-1] = _joined(last, item)
        elif isinstance(last, Run) and isinstance(item, Run) and len(last.values) < _JOINED:
            last.numbers = [*last.numbers, *item.numbers]
            last.stamps += item.stamps
            last.keys += item.keys
            last.values += item.values
        else:
            self._items.append(item)

    def _cut(self, count: int, size: int) -> tuple[Run, int]:
        """Removes up to `count` messages, of about `size` bytes, from the first run. Returns them and their weight."""
        run = self._items[0]
        assert isinstance(run, Run)
        count = min(count, len(run.values))
        while (taken := weight(run.keys[:count], run.values[:count])) > size and count > 1:
            count //= 2
        self._count -= count
        self._size -= taken
        if count == len(run.values):
            self._pop()
            return run, taken
        self._items[0] = Run(run.numbers[count:], run.stamps[count:], run.keys[count:], run.values[count:])
        return Run(run.numbers[:count], run.stamps[:count], run.keys[:count], run.values[:count]), taken

    def _pop(self) -> None:
        self._items.popleft()
        self._round -= bool(self._round)


def _joined(first: Hole, second: Hole) -> Hole:
    count = None if first.count is None or second.count is None else first.count + second.count
    return Hole(count, second.after, first.reason)
