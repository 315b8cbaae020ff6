"""Limits the repairs that one receiver may ask for, and detects a receiver that asks for too many."""

from typing import Protocol

SHARE = 0.25
"""How many repairs a receiver earns for each piece that the stream sends."""
FREE_RATE = 50
"""How many repairs it also earns each second, so that a quiet feed is repaired however bad the network."""
SAVED = 2048
"""The most repairs that it can save up, and the number that it starts with."""

SLOW_SHARE, SLOW_RATE = 0.15, 20
"""A period is bad if the receiver asks for more than this share of the pieces, and this many a second."""
PERIOD_S = 0.25
SLOW_PERIODS, CRYING_PERIODS = 2, 8
"""How many bad periods in a row make it slow, and how many with refused requests get it muted."""
MUTED_FOR_S = 10.0


class Path(Protocol):
    """A way to send packets to one receiver or to a group."""

    def send(self, packet: bytes) -> bool:
        """Returns false if there was no room for it just now."""


class Listener(Protocol):
    """Is told when its receiver asks for too many repairs."""

    def asks_too_much(self, reason: str) -> None: ...

    def muted(self, seconds: float, reason: str) -> None: ...


class Asker:
    """One receiver's token bucket for repairs, and its recent rate of requests."""

    def __init__(self, path: Path, listener: Listener, now: float, first: int, sent: int) -> None:
        """`first` is the first piece that it expects. `sent`, here and below, is how many the stream has sent."""
        self.path, self._listener = path, listener
        self._credit, self._earned = float(SAVED), (now, sent)
        self._period, self._asked, self._refused = (now, sent), 0, False
        self._slow_periods = self._crying_periods = 0
        self._muted_until = 0.0
        self._joined_at, self._catching_up = sent, sent - first

    @property
    def slow(self) -> bool:
        return self._slow_periods >= SLOW_PERIODS

    def heard(self, now: float, sent: int) -> bool:
        """Notes a NAK from the receiver. Returns false if the receiver is muted, and the NAK is to be ignored."""
        then, before = self._earned
        self._credit = min(SAVED, self._credit + SHARE * (sent - before) + FREE_RATE * (now - then))
        self._earned = now, sent
        if now - self._period[0] >= PERIOD_S:
            self._judge(now, sent)
        return now >= self._muted_until

    def ask(self, seq: int) -> bool:
        """Charges for a request for one piece, and returns whether it is allowed.

        The pieces that a new receiver needs from before it joined are free.
        """
        if seq < self._joined_at and self._catching_up:
            self._catching_up -= 1
            return True
        self._asked += 1
        if self._credit < 1:
            self._refused = True
            return False
        self._credit -= 1
        return True

    def _judge(self, now: float, sent: int) -> None:
        then, before = self._period
        rate, pieces = self._asked / (now - then), (sent - before) / (now - then)
        slow = rate > SLOW_RATE and rate > SLOW_SHARE * pieces
        self._slow_periods = self._slow_periods + 1 if slow else 0
        self._crying_periods = self._crying_periods + 1 if slow and self._refused else 0
        self._period, self._asked, self._refused = (now, sent), 0, False
        asks = f"for {rate:,.0f} retransmissions a second, on a feed of {pieces:,.0f} datagrams a second"
        if self._crying_periods >= CRYING_PERIODS:
            self._muted_until = now + MUTED_FOR_S
            self._listener.muted(MUTED_FOR_S, f"it gets no repairs for {MUTED_FOR_S:g} s, having kept asking {asks}")
        elif self.slow:
            self._listener.asks_too_much(f"it asks {asks}")
