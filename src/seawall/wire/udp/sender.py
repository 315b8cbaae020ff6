"""The node's end of a stream: it paces pieces out, keeps them for a while, and repeats those that are asked for.

No receiver can hold it back. A repair for one receiver goes by unicast, and takes nothing from the stream's rate. Only
a piece that several ask for goes to the group, or one receiver's bad cable would cost all the others bandwidth and CPU.
"""

import math
from bisect import bisect_left
from collections import OrderedDict, deque
from collections.abc import Callable
from itertools import chain

from seawall.wire.udp import packets
from seawall.wire.udp.asker import Asker, Path
from seawall.wire.udp.limits import Limits, Pace
from seawall.wire.udp.packets import DATA_HEADER, Piece
from seawall.wire.udp.seal import SEAL_SIZE

FIRST_BEAT_S, IDLE_BEAT_S = 0.005, 0.5
GATHER_S = 0.003
"""How long a group's repair waits for others to ask. It spans the receivers' random delay."""
IN_FLIGHT_S = 0.008
"""A request that comes this soon after a repair is ignored, since the two crossed in the network."""
RETRY_S = 0.001
WIRE_OVERHEAD_BYTES = 28 + SEAL_SIZE + DATA_HEADER
"""What a datagram adds to a piece's body, including the IPv4 and UDP headers."""
_MEMORY_OVERHEAD_BYTES = 300


class _Kept:
    """A piece that was sent and is kept for repairs, with when and for whom it was last repaired."""

    __slots__ = ("piece", "repaired_at", "repaired_for", "sent_at")

    def __init__(self, piece: Piece, now: float) -> None:
        self.piece, self.sent_at, self.repaired_at = piece, now, -math.inf
        self.repaired_for: list[Asker] | None = None  # `None` means the whole group

    def on_its_way(self, asker: Asker, now: float) -> bool:
        return now - self.repaired_at < IN_FLIGHT_S and (self.repaired_for is None or asker in self.repaired_for)


class Sender:
    """One stream's queue of pieces, its repair buffer and its heartbeats. Call `attend` when `due`."""

    def __init__(
        self, path: Path, after: int, limits: Limits, heading: Callable[[], tuple[int, int]], is_group: bool
    ) -> None:
        """`heading` gives the stamp and the epoch's tag for a packet that is sent now."""
        self.audience = 0
        """How many receivers listen."""
        self.sent = 0
        """The number of the next piece."""
        self.queue: deque[Piece] = deque()
        self._path, self._limits, self._heading, self._is_group = path, limits, heading, is_group
        self._pace = Pace(limits.rate)
        self._added = after  # the last message that was queued or skipped
        self._kept: dict[int, _Kept] = {}
        self._size = 0
        self._wanted: OrderedDict[int, tuple[float, list[Asker]]] = OrderedDict()  # repairs: when, and for whom
        self._beat_at, self._beat_after = 0.0, FIRST_BEAT_S
        self._repair_at = math.inf
        limits.streams += 1

    @property
    def due(self) -> float:
        """When to call `attend`."""
        return min(self._beat_at, self._repair_at)

    def add(self, pieces: list[Piece]) -> None:
        self.queue += pieces
        self._limits.queued += sum([len(piece.body) for piece in pieces])

    def reached(self, number: int) -> None:
        """Notes that each message up to `number` has been queued or skipped, which heartbeats then report."""
        self._added = number

    def flush(self, now: float) -> float | None:
        """Sends what the pace allows. Returns when to call again, or `None` if nothing is left."""
        queue, kept, limits, send = self.queue, self._kept, self._limits, self._path.send
        (stamp, epoch), room, seq, size = self._heading(), self._pace.room(now), self.sent, 0
        while queue and room > 0 and send(packets.data(stamp, epoch, seq, queue[0])):
            piece = queue.popleft()
            kept[seq] = _Kept(piece, now)
            seq += 1
            size += len(piece.body)
            room -= len(piece.body) + WIRE_OVERHEAD_BYTES
        if count := seq - self.sent:
            self.sent = seq
            self._pace.spend(size + count * WIRE_OVERHEAD_BYTES)
            self._beat_at, self._beat_after = now + FIRST_BEAT_S, FIRST_BEAT_S
            limits.counts["data"] += count
            limits.queued -= size
            self._resize(size + count * _MEMORY_OVERHEAD_BYTES)
            self._expire(now)
        return max(self._pace.due, now + RETRY_S) if queue else None

    def welcome(self, after: int) -> int:
        """The first piece that a new receiver needs, if it has the messages up to `after`."""
        self._beat_at, self._beat_after = 0.0, FIRST_BEAT_S  # so that it learns what it has missed while that is kept
        oldest = self._oldest
        seq = oldest + bisect_left(range(oldest, self.sent), after, key=lambda seq: self._kept[seq].piece.after)
        at = self._kept[seq].piece.after if seq < self.sent else self._after
        return seq if at <= after else max(oldest, seq - 1)

    def asked(self, asker: Asker, ranges: list[range], now: float) -> None:
        """Schedules the repairs that a NAK asks for. If some pieces are gone, a heartbeat tells the receiver so."""
        if not asker.heard(now, self.sent):
            return
        when, too_late = now + (GATHER_S if self.audience > 1 else 0), False
        for seq in chain.from_iterable(ranges):
            kept, wanted = self._kept.get(seq), self._wanted.get(seq)
            if kept is None:
                too_late = True
            elif (wanted and asker in wanted[1]) or kept.on_its_way(asker, now):
                continue
            elif not asker.ask(seq):
                self._limits.counts["refused"] += 1
            else:
                self._wanted.setdefault(seq, (when, []))[1].append(asker)
        if too_late and asker.ask(self.sent):
            asker.path.send(self._beat())
        self._repair(now)

    def attend(self, now: float) -> None:
        self._expire(now)
        self._repair(now)
        if now >= self._beat_at:
            self._path.send(self._beat())
            self._limits.counts["heartbeat"] += 1
            self._beat_after = min(2 * self._beat_after, IDLE_BEAT_S)
            self._beat_at = now + self._beat_after

    def close(self) -> None:
        self._limits.queued -= sum([len(piece.body) for piece in self.queue])
        self._limits.streams -= 1
        self._resize(-self._size)

    @property
    def _oldest(self) -> int:
        return self.sent - len(self._kept)

    @property
    def _after(self) -> int:
        return self.queue[0].after if self.queue else self._added

    def _beat(self) -> bytes:
        return packets.beat(*self._heading(), self.sent, self._after, self._oldest)

    def _repair(self, now: float) -> None:
        wanted, budget = self._wanted, self._limits.repairs
        self._repair_at = math.inf
        while wanted:
            seq, (when, askers) = next(iter(wanted.items()))
            if when > now or budget.room(now) <= 0 or self._pace.room(now) < -self._pace.burst:
                self._repair_at = max(when, now + RETRY_S)
                return
            del wanted[seq]
            if kept := self._kept.get(seq):
                self._repeat(seq, kept, askers, now)

    def _repeat(self, seq: int, kept: _Kept, askers: list[Asker], now: float) -> None:
        """Sends a repair: to the group if two healthy receivers or most of the audience want it, and else by unicast.

        A slow receiver gets a unicast repair only while half of the repair budget is left for the others.
        """
        budget, counts, size = self._limits.repairs, self._limits.counts, len(kept.piece.body) + WIRE_OVERHEAD_BYTES
        everyone = {*askers, *(kept.repaired_for or ())}
        sound = sum(not asker.slow for asker in everyone)
        if self._is_group and len(everyone) > 1 and (sound > 1 or 2 * len(everyone) > self.audience):
            paths, kept.repaired_for = [self._path], None
            self._pace.spend(size)
        else:
            served = [asker for asker in askers if not asker.slow or budget.room(now) > budget.burst / 2]
            counts["refused"] += len(askers) - len(served)
            paths, kept.repaired_for = [asker.path for asker in served], served
        kept.repaired_at = now
        for path in paths:
            path.send(packets.data(*self._heading(), seq, kept.piece))
        budget.spend(size * len(paths))
        counts["repair"] += len(paths)

    def _expire(self, now: float) -> None:
        """Drops the pieces older than `repair_age`.

        While memory is short, a stream that has more than an equal share drops newer ones too.
        """
        kept, limits = self._kept, self._limits
        since, share = now - limits.repair_age, limits.memory // limits.streams
        while kept and (kept[self._oldest].sent_at < since or (limits.kept > limits.memory and self._size > share)):
            self._resize(-len(kept.pop(self._oldest).piece.body) - _MEMORY_OVERHEAD_BYTES)

    def _resize(self, change: int) -> None:
        self._size += change
        self._limits.kept += change
