"""A connection as the feeds see it: the receivers on it that have something to send, and whether it can take more.

Nothing is written to a link whose socket is full, so a stalled connection holds one write, and its receivers a cursor.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from heapq import heappop, heappush
from typing import Protocol

from seawall.feeds.batch import NEVER, Cursor
from seawall.feeds.budget import QUANTUM_BYTES, SMALL_WRITE_BYTES
from seawall.feeds.faults import FAILED, log_fault
from seawall.feeds.hub import Hub, Task
from seawall.feeds.totals import bucket

TRUSTED_AFTER_BYTES = 8 * 1024 * 1024
MIN_STUCK_CAP_BYTES = 256 * 1024 * 1024
_GATHERED_BYTES = 4 * SMALL_WRITE_BYTES
_LEAST_COST_BYTES = 512  # of taking from a receiver, so that a step ends even if nothing is sent


class Outlet(Protocol):
    def send(self, frames: Sequence[bytes | memoryview]) -> bool:
        """Returns whether the socket took it all. If not, `Link.unblock` must be called when it has."""

    def direct(self) -> Callable[[bytes], int] | None:
        """The socket's own `send`, if nothing waits for the socket and nothing has to be done to the bytes."""

    def cut_off(self, reason: str) -> None:
        """Ends the connection."""


class NoOutlet:
    """An outlet that discards everything."""

    def send(self, frames: Sequence[bytes | memoryview]) -> bool:
        return True

    def direct(self) -> None:
        return None

    def cut_off(self, reason: str) -> None:
        pass


class Producer(ABC):
    """A receiver as its link sees it: something that produces frames when its turn comes."""

    __slots__ = ("cursor", "due")
    cursor: Cursor
    due: bool
    """Whether it is in its link's queue."""

    @property
    @abstractmethod
    def unsent(self) -> int:
        """How many events its feed has after its cursor."""

    @abstractmethod
    def keeps_up(self) -> bool:
        """Whether it belongs in the hub's live queue, rather than the background one."""

    @abstractmethod
    def wake(self) -> None:
        """Puts it in its link's queue, since it may have something to send."""

    @abstractmethod
    def take(self, frames: list[bytes], room: int, until: int, now: int) -> int:
        """Appends about `room` bytes to `frames`, with no event later than the stamp `until`. Returns their weight."""

    @abstractmethod
    def fail(self) -> None:
        """Ends it because of the exception that is being handled, which may have cost it events or its wake-up."""


class Link(Task):
    """Sends the frames of one connection's receivers."""

    __slots__ = (
        "_closed",
        "_due",
        "_frames",
        "_gathered",
        "_gathered_since",
        "_gathered_size",
        "_held",
        "_hub",
        "_in_background",
        "_in_live",
        "_ordered",
        "_outlet",
        "_receivers",
        "_turns",
        "blocked_since",
        "last_wait",
        "raw_send",
        "sent",
        "unblocked_at",
    )

    def __init__(self, hub: Hub, outlet: Outlet, ordered: bool) -> None:
        """An ordered link merges its receivers' events by time. Otherwise they take turns."""
        self._hub, self._outlet, self._ordered = hub, outlet, ordered
        self.blocked_since = self.unblocked_at = self.last_wait = 0
        self._due: list[tuple[int, int, Producer]] = []
        self._frames: list[bytes] = []
        self._gathered = self._gathered_size = self._gathered_since = 0  # of the events that `gather` left there
        self._held: list[bytes] = []
        self._in_live = self._in_background = False  # which of the hub's queues have it
        self._receivers: dict[Producer, None] = {}
        self.raw_send: Callable[[bytes], int] | None = None
        """The outlet's direct way, while the link has one receiver. What that does not take is for `send_rest`."""
        self._turns = 0
        self._closed = False
        self.sent = 0  # since it last stalled; the short ways leave out small writes

    def add(self, receiver: Producer) -> None:
        self._leave_broadcast()  # where its events would not be merged with the newcomer's
        self._receivers[receiver] = None
        self._open_raw_send()

    def remove(self, receiver: Producer) -> None:
        del self._receivers[receiver]
        if self._gathered:
            self._flush()
        self._open_raw_send()

    @property
    def unsent(self) -> int:
        """The events that have passed their receivers' cursors, and wait for its next step."""
        return self._gathered

    def can_gather(self) -> bool:
        """Whether events can go ahead of nothing that is due, in a write that is not yet large."""
        return not (self._due or self.blocked_since) and self._gathered_size < _GATHERED_BYTES

    def gather(self, frame: bytes, count: int, size: int, stamp: int) -> None:
        """Sends these events first in its next step."""
        self._frames.append(frame)
        if not self._gathered:
            self._gathered_since = stamp
        self._gathered += count
        self._gathered_size += size
        if not self._in_live:
            self._in_live = True
            self._hub.live.append(self)
            self._hub.start()

    def wake(self, receiver: Producer, live: bool) -> None:
        if not (receiver.due or self._closed):
            receiver.due = True
            self._turns = turn = self._turns + 1
            heappush(self._due, (receiver.cursor.stamp if self._ordered else turn, turn, receiver))
        if self.blocked_since or self._in_live:
            return
        hub = self._hub
        if live:
            self._in_live = True
            hub.live.append(self)
        elif not self._in_background:
            self._in_background = True
            hub.background.append(self)
        if not hub.running:
            hub.start()

    def step_live(self, now: int) -> None:
        self._in_live = False
        self.step(now)

    def step_background(self, now: int) -> None:
        self._in_background = False
        self.step(now)

    def step(self, now: int) -> None:
        """Sends about a quantum, of whatever its receivers have."""
        due, frames = self._due, self._frames
        in_live, self._in_live = self._in_live, True  # a receiver with more to send must not queue the link just yet
        left = QUANTUM_BYTES
        write = SMALL_WRITE_BYTES if self._hub.budget.tight and not self.trusted() else QUANTUM_BYTES
        try:
            while due and left > QUANTUM_BYTES // 4 and not self.blocked_since:
                room = write
                while due and room > write // 4:
                    receiver = heappop(due)[2]
                    receiver.due = False
                    until = due[0][0] if due and self._ordered else NEVER
                    try:
                        room -= receiver.take(frames, room, until, now) + _LEAST_COST_BYTES
                    except Exception:
                        room -= _LEAST_COST_BYTES
                        receiver.fail()
                left -= write - room
                self.sent += write - room
                if frames:
                    self._flush()
            if frames:
                self._flush()
        except Exception:  # what was being written is lost, whichever receivers it was for
            log_fault("writing to a connection")
            self.cut_off(FAILED)
            self.close()
        finally:
            self._in_live = in_live
        if due:
            self._requeue()

    def send_now(self) -> None:
        """Takes a step out of turn."""
        self._leave_broadcast()
        self.step(self._hub.now())

    def take_frames(self) -> list[bytes]:
        """Hands over the frames that its next step would write even to a full socket. The caller must send them."""
        frames = self._frames.copy()
        self._frames.clear()
        if self._gathered:
            self._hub.totals.delays[bucket(self._hub.now() - self._gathered_since)] += self._gathered
            self._gathered = self._gathered_size = 0
        return frames

    def say(self, frame: bytes) -> None:
        """Sends a notice that needs no credit, after whatever this step has gathered."""
        self._frames.append(frame)
        self._flush()

    def send_rest(self, frame: bytes, taken: int) -> None:
        if not self._outlet.send([memoryview(frame)[taken:]]):
            self._hold([frame])

    def cut_off(self, reason: str) -> None:
        self.raw_send = None
        self._outlet.cut_off(reason)

    def block(self) -> None:
        """The socket is full."""
        if not self.blocked_since:
            self.blocked_since, self.raw_send = self._hub.now(), None

    def unblock(self) -> None:
        if self.blocked_since and not self._closed:
            self.unblocked_at = self._hub.now()
            self.last_wait = self.unblocked_at - self.blocked_since
            self.blocked_since = 0
            if self.last_wait > 1_000_000:
                self.sent = 0
            self._let_go()
            self._open_raw_send()
            if self._due:
                self._requeue()

    def close(self) -> None:
        """Nothing more is sent. It lets go of its outlet, which refers back to it."""
        self.block()
        self._let_go()
        self._due.clear()
        self._frames.clear()
        self._outlet, self._closed = NoOutlet(), True

    def tick(self) -> None:
        """A write is at least one event, so huge events can pass the budget. Past a cap, their holders are cut off."""
        budget, now = self._hub.budget, self._hub.now()
        stalled_on_much = now - self.blocked_since > 1_000_000 and sum(map(len, self._held)) > 2 * SMALL_WRITE_BYTES
        if budget.unsent > max(2 * budget.limit, MIN_STUCK_CAP_BYTES) and stalled_on_much:
            self._let_go()
            self.cut_off("it stalled on a large write, and the node had no room left for those")

    def trusted(self) -> bool:
        """While the budget is tight, only a link that has long kept up is trusted with a large write."""
        budget = self._hub.budget
        return self.sent > TRUSTED_AFTER_BYTES and budget.unsent < budget.limit * 3 // 4

    def _leave_broadcast(self) -> None:
        if len(self._receivers) == 1 and (only := next(iter(self._receivers))).unsent:
            only.wake()

    def _open_raw_send(self) -> None:
        self.raw_send = self._outlet.direct() if len(self._receivers) == 1 and not self.blocked_since else None

    def _requeue(self) -> None:
        receiver = self._due[0][2]
        self.wake(receiver, receiver.keeps_up())

    def _flush(self) -> None:
        frames = self.take_frames()
        if not self._outlet.send(frames):
            self._hold(frames)

    def _hold(self, frames: list[bytes]) -> None:
        """The socket is stuck on these."""
        self.block()
        self._held += frames
        self._hub.budget.hold(frames)
        self._hub.ticking[self] = None

    def _let_go(self) -> None:
        if self._held:
            self._hub.budget.let_go(self._held)
            self._held.clear()
            del self._hub.ticking[self]
