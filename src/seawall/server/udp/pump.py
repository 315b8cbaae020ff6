"""Reads a feed for a stream of datagrams, as one receiver however many listen.

It waits only for the stream's rate, and skips what that has left too far behind for every listener.
"""

from collections.abc import Callable
from typing import Any, cast

from seawall.errors import Error
from seawall.feeds.batch import Mark, Span
from seawall.feeds.feed import Feed
from seawall.feeds.latest import Digest
from seawall.feeds.link import Link
from seawall.feeds.receiver import Receiver
from seawall.feeds.terms import Terms
from seawall.wire.datagrams.packets import Piece
from seawall.wire.datagrams.packing import pack
from seawall.wire.datagrams.sender import Sender
from seawall.wire.framing import NativeFraming
from seawall.wire.limits import MIB


class Packer:
    """Keeps its last result, which the unicast receivers that keep up with a feed all want next."""

    def __init__(self, packet_size: int) -> None:
        self._packet_size = packet_size
        self._last: tuple[tuple[Feed, int, int], list[Piece]] | None = None

    def pieces(self, feed: Feed, span: Span) -> list[Piece]:
        if self._last and self._last[0] == (feed, span.numbers, span.count):
            return self._last[1]
        stamps, keys, values = list[int](), list[bytes | None](), list[Any]()
        for batch, start, stop in span.parts:
            stamps += batch.record.stamps[start:stop]
            keys += batch.record.keys[start:stop]
            values += batch.record.values[start:stop]
        pieces = pack(span.numbers - 1, (stamps, keys, values), self._packet_size)
        self._last = ((feed, span.numbers, span.count), pieces) if span.size < MIB else None
        return pieces


class Pump(Receiver):
    __slots__ = ("_bite", "_flush", "_on_error", "_packer", "_sender")

    def __init__(
        self,
        feed: Feed,
        mark: Mark,
        sender: Sender,
        packer: Packer,
        bite: int,
        flush: Callable[[], bool],
        on_error: Callable[[Error], None],
    ) -> None:
        """It queues about `bite` at a time. `flush` sends some, and says whether there is room for more."""
        self._sender, self._packer, self._bite, self._flush, self._on_error = sender, packer, bite, flush, on_error
        super().__init__(feed, Link(feed.hub, _NoSocket(), ordered=False), Terms(policy="drop"), mark, NativeFraming(0))

    def keep_within(self, max_lag: int, max_age: float) -> None:
        self.policy.max_lag, self._max_age = max_lag, int(max_age * 1e6)

    def take(self, frames: list[bytes], room: int, until: int, now: int) -> int:
        if self.state != "gone" and (self._sender.has_room or self._flush()):
            super().take(frames, min(room, self._bite), until, now)
            self._sender.reached(self.mark.number)
            if self._sender.queue:
                self._flush()
        return room  # a system call for each datagram makes this a whole turn's work

    def end(self, error: Error) -> None:
        self._on_error(error)

    def _emit(self, frames: list[bytes], events: Span | Digest, now: int) -> None:
        self._sender.add(self._packer.pieces(self.feed, cast(Span, events)))

    def _pass_over(self, mark: Mark) -> None:
        """The listeners count the loss, each for itself."""
        self.mark = self.feed.head if mark.number == self.feed.head.number else mark


class _NoSocket:
    def send(self, frames: list[bytes]) -> bool:
        return True

    def direct(self) -> None:
        return None

    def cut_off(self, reason: str) -> None: ...
