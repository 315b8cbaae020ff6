"""The client's end of a stream: it puts pieces in order, asks for those that are missing, and gives up in time.

Every piece and heartbeat says which messages come before it. So each message comes out once and in order, or is
counted in a `Hole`.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from heapq import heappop, heappush
from random import Random

from msgspec import Struct

from seawall.base.limits import MIB
from seawall.wire.udp import packets
from seawall.wire.udp.packets import FIRST, LAST, MAX_ASKED, MAX_RANGES, WHOLE, Beat, Data, Piece
from seawall.wire.udp.packing import MAX_BODY_BYTES, unpack

MAX_HELD_BYTES = 32 * MIB
MAX_HELD = 65_536
"""The most pieces from the first that is missing to the last that is known to have been sent."""

DELAY_S = 0.0005, 0.003
"""The range of the random wait before a first NAK. The piece may only be late, or another receiver may ask for it."""
FIRST_RETRY_S, LAST_RETRY_S = 0.012, 0.1
_RANGE, _RANGE_EVERY_S = 64, 0.005
_NAKS_AT_ONCE = 8

NOT_REPAIRED = "their datagrams were lost, and not repaired in time"
MUTED = "their datagrams were lost, and for now the node repairs none for this receiver, which asked for too many"
NOT_SENT = "the node did not send them: they were too far behind, as when a feed is over udp_rate, or no longer held"


class Run(Struct):
    """Messages, in order."""

    numbers: Sequence[int]
    stamps: list[int]
    keys: list[bytes | None]
    values: list[bytes]


class Hole(Struct):
    """`count` messages are lost, or an unknown number if it is `None`. The feed goes on after message `after`."""

    count: int | None
    after: int
    reason: str


class Recovery:
    """A reorder buffer that sends NAKs. Pass packets to `heard`, call `attend` when `due`, and take from `out`."""

    def __init__(self, seq: int, after: int, timeout_s: float, send: Callable[[bytes], object], rng: Random) -> None:
        """It starts at piece `seq`, passes over the messages up to `after`, and waits `timeout_s` for a repair."""
        self.out: list[Run | Hole] = []
        """The messages and holes that are ready, in order. The caller removes them."""
        self._timeout_s, self._send, self._rng = timeout_s, send, rng
        self._next = self._known = seq  # the next piece to release, and the first not known to have been sent
        self._after = after
        self._held: dict[int, Piece] = {}
        self._held_bytes = 0
        self._asks: list[tuple[float, int, int, float]] = []  # when to ask, for which, and how long to wait after that
        self._deadlines: deque[tuple[float, int]] = deque()  # when to give up on the pieces below each number
        self._fragments: bytearray | None = None
        self._beat = Beat(0, 0, -1, 0, 0)
        self._cause = NOT_SENT  # of the next hole
        self._muted_until = 0.0

    @property
    def due(self) -> float:
        """When to call `attend`."""
        if self._next == self._known:
            return math.inf
        return min(self._asks[0][0] if self._asks else math.inf, self._deadlines[0][0])

    def mute(self, seconds: float, now: float) -> None:
        """Stops waiting for repairs for `seconds`, during which the node will send none."""
        self._muted_until = now + seconds
        self._give_up(self._known, now)

    def heard(self, packet: Data | Beat, now: float) -> None:
        seq = packet.seq
        if seq > self._known:
            self._miss(seq, now)
        if isinstance(packet, Beat):
            if (seq, packet.after) > (self._beat.seq, self._beat.after):
                self._beat = packet
            self._give_up(min(packet.oldest, seq), now)
        elif seq == self._next:
            self._known = max(self._known, seq + 1)
            self._next += 1
            self._take(packet.piece)
            if self._deadlines or self._beat.seq == self._next:
                self._release()
        elif seq > self._next and seq not in self._held:
            self._known = max(self._known, seq + 1)
            self._held[seq] = packet.piece
            self._held_bytes += len(packet.piece.body)
            while self._held_bytes > MAX_HELD_BYTES or self._known - self._next > MAX_HELD:
                self._give_up(self._next + 1, now)

    def attend(self, now: float) -> None:
        while self._deadlines and self._deadlines[0][0] <= now:
            self._give_up(self._deadlines[0][1], now)
        for _ in range(_NAKS_AT_ONCE):
            if not (ranges := self._to_ask(now)):
                break
            self._send(packets.nak(ranges))

    def _miss(self, seq: int, now: float) -> None:
        """Schedules NAKs and a deadline for the missing pieces, from `_known` to before `seq`."""
        start, self._known = max(self._known, seq - MAX_HELD), seq
        muted = now < self._muted_until
        self._deadlines.append((now + (DELAY_S[1] if muted else self._timeout_s), seq))
        self._give_up(seq - MAX_HELD, now)
        if not muted:
            when = now + self._rng.uniform(*DELAY_S)
            for first in range(start, seq, _RANGE):
                heappush(self._asks, (when, first, min(first + _RANGE, seq), FIRST_RETRY_S))
                when += _RANGE_EVERY_S  # so that a long outage is not repaired in one burst, which would be lost again

    def _to_ask(self, now: float) -> list[range]:
        asks, ranges, count = self._asks, list[range](), 0
        while asks and asks[0][0] <= now and len(ranges) < MAX_RANGES and count <= MAX_ASKED - _RANGE:
            _, start, stop, wait = heappop(asks)
            start = next((seq for seq in range(max(start, self._next), stop) if seq not in self._held), stop)
            end = next((seq for seq in range(start, stop) if seq in self._held), stop)
            if end < stop:
                heappush(asks, (now, end, stop, wait))
            if start < end:
                ranges.append(range(start, end))
                count += end - start
                heappush(asks, (now + wait * self._rng.uniform(1, 1.25), start, end, min(1.5 * wait, LAST_RETRY_S)))
        return ranges

    def _give_up(self, below: int, now: float) -> None:
        """Stops waiting for the pieces below this number, and releases those that follow them."""
        while self._next < below:
            self._fragments, self._cause = None, MUTED if now < self._muted_until else NOT_REPAIRED
            self._next = self._next + 1 if self._held else below
            self._release()
        self._release()

    def _release(self) -> None:
        while piece := self._held.pop(self._next, None):
            self._next += 1
            self._held_bytes -= len(piece.body)
            self._take(piece)
        while self._deadlines and self._deadlines[0][1] <= self._next:
            self._deadlines.popleft()
        if self._next == self._known:
            self._asks.clear()
            if self._next == self._beat.seq:
                self._lose_through(self._beat.after)

    def _take(self, piece: Piece) -> None:
        body: bytes | bytearray = piece.body
        if piece.part != WHOLE:
            fragments = bytearray() if piece.part == FIRST else self._fragments
            self._fragments = None
            if fragments is None or len(fragments) + len(body) > MAX_BODY_BYTES:
                return
            fragments += body
            if piece.part != LAST:
                self._fragments = fragments
                return
            body = fragments
        if not (columns := unpack(body)):
            return
        self._lose_through(piece.after)
        self._cause = NOT_SENT
        stamps, keys, values = columns
        if seen := self._after - piece.after:
            stamps, keys, values = stamps[seen:], keys[seen:], values[seen:]
        if not values:
            return
        first, self._after = self._after + 1, self._after + len(values)
        if self.out and isinstance(run := self.out[-1], Run):
            run.numbers = range(run.numbers[0], self._after + 1)
            run.stamps += stamps
            run.keys += keys
            run.values += values
        else:
            self.out.append(Run(range(first, self._after + 1), stamps, keys, values))

    def _lose_through(self, number: int) -> None:
        if number > self._after:
            self.out.append(Hole(number - self._after, number, self._cause))
            self._after, self._cause = number, NOT_SENT
