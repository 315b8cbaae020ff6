"""A feed's buffer in the client: pushes go in, events come out, and credit goes back. It does no I/O.

The window follows the application's pace, so that the buffer holds about a fifth of a second of its work. The rest
stays on the node, where the receiver's policy can reach it.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from seawall.client.codec import UNDECODABLE, Codec, to_text
from seawall.events import Deleted, Loss, Message, Put, Reset, Synced, Undecodable
from seawall.wire.names import NO_POSITION

FIRST_WINDOW = 32
MIN_WINDOW = 2
MAX_WINDOW = 16_384
BUFFER_SECONDS = 0.2
REPORT_BYTES = 256 * 1024
_DECODED_AT_ONCE = 512


class _Run:
    """Events or entries as they came, flat, of which those from `start` on are still to be decoded."""

    __slots__ = ("born", "count", "flat", "numbers", "prefix", "start")

    def __init__(self, flat: list[Any], numbers: Sequence[int] | None, prefix: str, born: float) -> None:
        self.flat, self.numbers, self.prefix = flat, numbers, prefix
        self.born = born  # added to an event's time in seconds, gives that time on the client's clock
        self.count = len(flat) // (2 if numbers is None else 3)
        self.start = 0


class Inbox:
    def __init__(self, codec: Codec, is_map: bool, send_credit: Callable[[int, int, int], None]) -> None:
        self.ready: deque[Any] = deque()
        """Decoded events. The application takes from the left, and `refill` is called only once it is empty."""
        self.resume_after: str | None = None
        """The last position received, if the feed can go on from it."""
        self.window = FIRST_WINDOW
        self.conflated = self.lost = self.resets = 0
        self._codec, self._is_map, self._send_credit = codec, is_map, send_credit
        self._runs: deque[_Run | Loss | Reset | Synced] = deque()
        self._prefix, self._number = "", 0
        self._max_window, self._max_age = MAX_WINDOW, 0.0
        self._whole = not is_map  # false while a snapshot is arriving
        self._received = self._earlier = 0  # items: in all, and before this subscription
        self._released = self._stale = 0  # items moved to `ready` or discarded; those discarded on this subscription
        self._events, self._ready_are_events = 0, False
        self._reported, self._reported_at, self._unreported_bytes = 0, 0.0, 0
        self._starved = False
        self._head = 0  # the node's last event when the subscription was made
        self._backlog_end: int | None = None  # how many items it took to get there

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
    def unreported(self) -> bool:
        return self.taken != self._reported

    def opened(self, reply: dict[bytes, Any], now: float) -> None:
        """Takes the node's reply to a subscription: the first, or one that resumes the feed."""
        self._prefix, self._number = reply[b"epoch"].decode() + "-", reply[b"after"]
        if not self._is_map and self.resume_after is None:
            self.resume_after = f"{self._prefix}{self._number}"
        self._max_window = min(MAX_WINDOW, reply[b"max_lag"] or MAX_WINDOW)
        self._max_age = 0 if self._is_map else reply[b"max_age"] / 1000
        self._earlier, self._stale = self._received, 0
        self.window = min(self.window, self._max_window)
        self._reported_at = now
        self._head = reply[b"head"]
        self._backlog_end = None if reply[b"afresh"] or self._number < self._head else self._received
        self._grant()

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
            self._number = frame[3]
            item = Loss(frame[2], to_text(frame[4]), f"{self._prefix}{self._number}")
        elif kind == b"reset":
            self._number, self._whole, item = frame[2], False, Reset(to_text(frame[3]))
        else:
            self._whole, item = True, Synced(f"{self._prefix}{frame[2]}")
        self._runs.append(item)
        self._received += item.count if isinstance(item, _Run) else 1
        self.resume_after = f"{self._prefix}{self._number}" if self._whole else None
        if not self._whole:
            self._backlog_end = None
        elif self._backlog_end is None and self._number >= self._head:
            self._backlog_end = self._received

    def refill(self, now: float) -> bool:
        """Decodes some more. Returns false if there is nothing, and the application has to wait."""
        if self.taken - self._reported >= self.window // 2 or self._unreported_bytes >= REPORT_BYTES:
            self.report(now)
        if not self._runs:
            self._starved = True
            return False
        run = self._runs[0]
        if not isinstance(run, _Run):
            self._release_notice(run)
            self._runs.popleft()
            self._released += 1
        elif not (self._max_age and self._discard_stale(now)):
            self._decode(run, 1 if self._max_age else min(_DECODED_AT_ONCE, max(1, self.window // 4)))
        return True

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
        """What is left from an earlier connection goes first, so reconnecting never enlarges the buffer."""
        if self.taken >= self._earlier:
            self._send_credit(self.taken - self._earlier, self.window, self._stale)

    def _release_notice(self, notice: Loss | Reset | Synced) -> None:
        self.ready.append(notice)
        self._ready_are_events = False
        if isinstance(notice, Loss):
            self.lost += notice.count or 0
        self.resets += isinstance(notice, Reset)

    def _discard_stale(self, now: float) -> bool:
        count, position = 0, ""
        while self._runs and isinstance(run := self._runs[0], _Run) and run.numbers:
            if now - (run.flat[3 * run.start] / 1e6 + run.born) <= self._max_age:
                break
            count, position = count + 1, f"{run.prefix}{run.numbers[run.start]}"
            self._stale += self._released >= self._earlier
            self._advance(run, run.start + 1)
        if count:
            # It stands for the last of them as an item, and the application takes it at once.
            self._release_notice(Loss(count, f"they were older than max_age, {self._max_age:g} s", position))
        return bool(count)

    def _decode(self, run: _Run, count: int) -> None:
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
