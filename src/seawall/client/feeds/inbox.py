"""A feed's buffer in the client: pushes go in, events come out, and credit goes back. It does no I/O.

The window follows the application's pace, so that the buffer holds about a fifth of a second of its work. The rest
stays on the node, where the receiver's policy can reach it.
"""

import contextlib
import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from seawall.base.names import NO_POSITION
from seawall.client.codec import UNDECODABLE, Codec, to_text
from seawall.events import Deleted, Loss, Message, Put, Reset, Synced, Undecodable

FIRST_WINDOW = 32
MIN_WINDOW = 2
MAX_WINDOW = 16_384
BUFFER_SECONDS = 0.2
REPORT_BYTES = 256 * 1024
AGE_CHECKED_EVERY_S = 0.005
"""The least time between checks of `max_age`. Without it, an application at the limit might get only losses."""
_DECODED_AT_ONCE = 256  # few enough that they are freed before they set off the garbage collector


class _Run:
    """The events or snapshot entries of one push, as a flat list. Those from index `start` on are not yet decoded."""

    __slots__ = ("born", "count", "decoded", "flat", "numbers", "prefix", "start")

    def __init__(self, flat: list[Any], numbers: Sequence[int] | None, prefix: str, born: float) -> None:
        self.flat, self.numbers, self.prefix = flat, numbers, prefix
        self.born = born  # added to an event's time in seconds, gives that time on the client's clock
        self.count = len(flat) // (2 if numbers is None else 3)
        self.start = 0
        self.decoded: deque[Any] | None = None  # some from `start` on, taken back from `ready`

    @property
    def time(self) -> float:
        """The time of the event at `start`, in seconds on the client's clock."""
        stamp: int = self.flat[3 * self.start]
        return stamp / 1e6 + self.born


class Inbox:
    """What a feed has received and its application has not yet taken, across reconnections.

    Pushes wait undecoded in `_runs`. `refill` decodes a few into `ready`, and `report` returns credit for those taken
    from there. Credit counts items: events, snapshot entries and notices.
    """

    def __init__(
        self, codec: Codec, is_map: bool, send_credit: Callable[[int, int, int], None], resync: Callable[[], None]
    ) -> None:
        self.ready: deque[Any] = deque()
        """Decoded events. The application takes from the left, and `refill` is called only once it is empty."""
        self.expires = math.inf
        """After this time `ready` may hold events older than `max_age`, and must be put back."""
        self.resume_after: str | None = None
        """The last position received, if the feed can go on from it."""
        self.window = FIRST_WINDOW
        self.conflated = self.lost = self.resets = 0
        self._codec, self._is_map, self._send_credit, self._resync = codec, is_map, send_credit, resync
        self._runs: deque[_Run | Loss | Reset | Synced] = deque()
        self._prefix, self._number = "", 0
        self._max_window, self._max_age = MAX_WINDOW, 0.0
        self._whole = not is_map  # false while a snapshot is arriving
        self._starts_with_reset = False
        self._in_snapshot = False  # the application has had `Reset`, and not yet `Synced`
        self._lapsed = False  # changes were discarded, so everything is until the next `Reset`
        self._discarded_at = -math.inf
        self._ready_run: _Run | None = None  # where `ready` came from, if it can expire
        self._stand_in = False  # `ready` holds a `Loss`, which is counted as the last stale item
        self._received = self._earlier = 0  # items: in all, and before this subscription
        self._released = self._stale = 0  # items moved to `ready` or discarded; those discarded on this subscription
        self._events, self._ready_are_events = 0, False
        self._reported, self._reported_at, self._unreported_bytes = 0, 0.0, 0
        self._starved = False
        self._head = 0  # the node's last event when the subscription was made
        self._backlog_end: int | None = None  # the value of `_received` when `_head` was reached

    @property
    def taken(self) -> int:
        return self._released - len(self.ready)

    @property
    def buffered(self) -> int:
        return self._received - self.taken

    @property
    def delivered(self) -> int:
        """Messages and changes handed over, not counting the entries of snapshots."""
        return self._events - len(self.ready) * self._ready_are_events

    @property
    def caught_up(self) -> bool:
        """Whether the application has had all that there was when the subscription was made."""
        return self._backlog_end is not None and self.taken >= self._backlog_end

    @property
    def awaits_reset(self) -> bool:
        """Whether a watch has to start with a snapshot, and nothing has come since it was made."""
        return self._starts_with_reset and self._received == self._earlier

    @property
    def unreported(self) -> bool:
        return self.taken != self._reported

    def opened(self, reply: dict[bytes, Any], now: float) -> None:
        """Takes the node's reply to a subscription: the first, or one that resumes the feed."""
        self._number = reply[b"after"]
        self.use_effective_options(reply)
        if not self._is_map and self.resume_after is None:
            self.resume_after = self.position(self._number)
        self._earlier, self._stale, self._stand_in = self._received, 0, False
        self._whole = self._whole or not reply[b"afresh"]
        self._starts_with_reset = self._is_map and bool(reply[b"afresh"])
        self._reported_at = now
        self._grant()
        if self._lapsed:
            self._ask_for_reset()

    def use_effective_options(self, reply: dict[bytes, Any]) -> None:
        """Takes the epoch and limits from a reply.

        A UDP subscription that resumes calls only this, since its pushes and credit continue from the last one.
        """
        self.use_epoch(reply[b"epoch"])
        self._max_window = min(MAX_WINDOW, reply[b"max_lag"] or MAX_WINDOW)
        self._max_age = reply[b"max_age"] / 1000
        self.window = min(self.window, self._max_window)
        self._head = reply[b"head"]
        self._backlog_end = None if reply[b"afresh"] or self._number < self._head else self._received

    def detach(self) -> None:
        """Drops the callbacks, so that no more credit or resync requests are sent."""
        self._send_credit, self._resync = lambda taken, window, stale: None, lambda: None

    def use_epoch(self, epoch: bytes) -> None:
        self._prefix = epoch.decode() + "-"

    def position(self, number: int) -> str:
        return f"{self._prefix}{number}"

    def receive(self, frame: list[Any], now: float) -> None:
        kind = frame[0]
        item: _Run | Loss | Reset | Synced
        if kind == b"events":
            _, _, node_time, numbers, flat = frame
            numbers = range(numbers, numbers + len(flat) // 3) if isinstance(numbers, int) else numbers
            self.conflated += numbers[-1] - self._number - len(numbers)
            self._number = numbers[-1]
            item = _Run(flat, numbers, self._prefix, now - node_time / 1e6)
        elif kind == b"entries":
            item = _Run(frame[2], None, "", now)
        elif kind == b"loss":
            self.conflated += 0 if frame[2] is None else frame[3] - self._number - frame[2]
            self._number = frame[3]
            item = Loss(frame[2], to_text(frame[4]), self.position(self._number))
        elif kind == b"reset":
            self._number, self._whole, item = frame[2], False, Reset(to_text(frame[3]))
        else:
            self._whole, item = True, Synced(self.position(frame[2]))
        self._runs.append(item)
        self._received += item.count if isinstance(item, _Run) else 1
        self.resume_after = self.position(self._number) if self._whole else None
        if not self._whole:
            self._backlog_end = None
        elif self._backlog_end is None and self._number >= self._head:
            self._backlog_end = self._received

    def refill(self, now: float) -> bool:
        """Decodes some more. Returns false if there is nothing, and the application has to wait."""
        if self.taken - self._reported >= self.window // 2 or self._unreported_bytes >= REPORT_BYTES:
            self.report(now)
        self.expires, self._ready_run, self._stand_in = math.inf, None, False
        judged = now if now > self._discarded_at + AGE_CHECKED_EVERY_S else self._discarded_at
        if self._max_age and not self._in_snapshot:
            (self._discard_changes if self._is_map else self._discard_messages)(judged)
            if self.ready:
                return True
        if not self._runs:
            self._starved = True
            if not self._whole:
                self.report(now)  # the node may be waiting for this to send `Reset` or `Synced`
                self._starved = True
            return False
        run = self._runs[0]
        if not isinstance(run, _Run):
            self._release_notice(run)
            self._runs.popleft()
            self._released += 1
            return True
        if self._max_age and not self._in_snapshot:
            self.expires, self._ready_run = max(run.time + self._max_age, judged + AGE_CHECKED_EVERY_S), run
        self._decode(run, min(_DECODED_AT_ONCE, max(1, self.window // 4)))
        return True

    def put_back(self) -> None:
        """Empties `ready` once it has expired, so that `refill` judges its events again."""
        run, events = self._ready_run, deque[Any]()
        assert run
        with contextlib.suppress(IndexError):  # one at a time, since another thread may be taking from the left
            while True:
                events.appendleft(self.ready.pop())
        if events:
            if run.start == run.count:
                self._runs.appendleft(run)
            run.start, run.decoded = run.start - len(events), events
            self._released -= len(events)
            self._events -= len(events)

    def report(self, now: float) -> None:
        """Tells the node how far the application has come, and fits the window to its pace."""
        count = self.taken - self._reported
        if not count:
            return
        if not self._starved:
            pace = count / max(now - self._reported_at, 1e-6)
            self.window = max(MIN_WINDOW, min(int(pace * BUFFER_SECONDS), 4 * self.window))
        elif count >= self.window // 2:
            self.window *= 4 if now - self._reported_at < BUFFER_SECONDS / 8 else 2
        self.window = min(self.window, self._max_window)
        self._reported, self._reported_at = self.taken, now
        self._unreported_bytes, self._starved = 0, False
        self._grant()

    def _grant(self) -> None:
        """Sends credit, but not until the items from an earlier connection are taken.

        So reconnecting adds no buffer.
        """
        waiting = len(self.ready)
        if (taken := self._released - waiting - self._earlier) >= 0:
            self._send_credit(taken, self.window, self._stale - waiting * self._stand_in)

    def _release_notice(self, notice: Loss | Reset | Synced) -> None:
        self.ready.append(notice)
        self._ready_are_events = False
        if isinstance(notice, Loss):
            self.lost += notice.count or 0
        else:
            self._in_snapshot, self._lapsed = isinstance(notice, Reset), False
            self.resets += self._in_snapshot

    def _discard_messages(self, now: float) -> None:
        count, position = 0, ""
        while self._runs and isinstance(run := self._runs[0], _Run) and run.numbers and now - run.time > self._max_age:
            count, position = count + 1, f"{run.prefix}{run.numbers[run.start]}"
            if run.decoded:
                run.decoded.popleft()
            self._discard(run, run.start + 1)
        if count:
            # For credit, the `Loss` counts as the last discarded item, which is taken when the `Loss` is.
            self._release_notice(Loss(count, f"they were older than max_age, {self._max_age:g} s", position))
            self._stand_in, self._discarded_at = self._released > self._earlier, now

    def _discard_changes(self, now: float) -> None:
        """Once one change is older than `max_age`, discards all up to the next snapshot, and asks for one."""
        runs, lapsed = self._runs, self._lapsed
        if not (lapsed or (runs and isinstance(runs[0], _Run) and now - runs[0].time > self._max_age)):
            return
        while runs and isinstance(run := runs[0], _Run):
            self._discard(run, run.count)
        self._lapsed = True
        self.report(now)
        if not lapsed:
            self._ask_for_reset()

    def _ask_for_reset(self) -> None:
        if not any(isinstance(item, Reset) for item in self._runs):
            self._whole, self.resume_after, self._backlog_end = False, None, None
            self._resync()

    def _discard(self, run: _Run, to: int) -> None:
        if self._released >= self._earlier:
            self._stale += to - run.start
        self._advance(run, to)

    def _decode(self, run: _Run, count: int) -> None:
        if events := run.decoded:
            self.ready += events
            self._events, self._ready_are_events, run.decoded = self._events + len(events), True, None
            self._advance(run, run.start + len(events))
            return
        start, stop = run.start, min(run.count, run.start + count)
        if run.numbers is None:
            keys, raws = run.flat[2 * start : 2 * stop : 2], run.flat[2 * start + 1 : 2 * stop : 2]
            positions = [NO_POSITION] * len(keys)
        else:
            keys, raws = run.flat[3 * start + 1 : 3 * stop : 3], run.flat[3 * start + 2 : 3 * stop : 3]
            prefix = run.prefix
            positions = [f"{prefix}{number}" for number in run.numbers[start:stop]]
            self._events += stop - start
        if keys.count(None) < len(keys):
            keys = [None if key is None else key.decode(errors="surrogateescape") for key in keys]
        self.ready += self._events_of(keys, raws, positions)
        self._ready_are_events = run.numbers is not None
        self._unreported_bytes += sum(map(len, filter(None, raws)))
        self._advance(run, stop)

    def _events_of(self, keys: list[Any], raws: list[Any], positions: list[str]) -> list[Any]:
        if None not in raws:
            try:
                values = list(map(self._codec.parse, raws))
            except UNDECODABLE:
                pass
            else:
                return list(
                    map(Put, keys, values, positions) if self._is_map else map(Message, values, keys, positions)
                )
        return list(map(self._event_of, keys, raws, positions))

    def _event_of(self, key: Any, raw: bytes | None, position: str) -> Any:
        if raw is None:
            return Deleted(key, position)
        try:
            value = self._codec.parse(raw)
        except UNDECODABLE:
            return Undecodable(raw, position, key)
        return Put(key, value, position) if self._is_map else Message(value, key, position)

    def _advance(self, run: _Run, to: int) -> None:
        self._released += to - run.start
        run.start = to
        if to == run.count:
            self._runs.popleft()
