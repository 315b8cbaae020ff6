"""One subscription's datagrams, from the first hello on: opened, put in order, and passed to the backlog."""

from collections import deque
from collections.abc import Callable
from random import Random

from seawall.client.datagrams.backlog import Backlog
from seawall.wire.datagrams import packets
from seawall.wire.datagrams.packets import NO_COOKIE, Beat, Challenge, Data
from seawall.wire.datagrams.recovery import Recovery
from seawall.wire.datagrams.seal import ID, Seal

HELLO_EVERY = 0.05
GROUP_KEYS = 3
_EARLY = 1024


class Tuner:
    def __init__(self, seal: Seal, send: Callable[[bytes], object], rng: Random) -> None:
        self.fresh = False
        """Set whenever a datagram comes that is no replay."""
        self._own, self._send, self._rng = seal, send, rng
        self._seals = {seal.id: seal}
        self._cookies = [NO_COOKIE, NO_COOKIE]
        self._hello_at = 0.0
        self._early: deque[bytes] = deque(maxlen=_EARLY)  # those that overtook the node's reply
        self._started: tuple[Recovery, Backlog] | None = None
        self._skew = 0.0

    @property
    def due(self) -> float:
        """When to call `attend`."""
        return self._started[0].due if self._started else self._hello_at

    def stamp(self, now: float) -> int:
        """The node's clock, as far as datagrams have shown it."""
        return int((now + self._skew) * 1e6)

    def add_key(self, id: bytes, key: bytes) -> None:
        self._seals[id] = Seal(id, key)
        if len(self._seals) > 1 + GROUP_KEYS:
            del self._seals[list(self._seals)[1]]

    def start(self, seq: int, after: int, patience: float, backlog: Backlog, now: float) -> None:
        self._started = Recovery(seq, after, patience, self._say, self._rng), backlog
        while self._early:
            self.heard(self._early.popleft(), now)

    def mute(self, seconds: float, now: float) -> None:
        if self._started:
            self._started[0].mute(seconds, now)

    def heard(self, datagram: bytes, now: float) -> None:
        """Call `attend` after the last of those that are at hand."""
        seal = self._seals.get(datagram[ID])
        packet = packets.parse(opened) if seal and (opened := seal.open(datagram)) else None
        if not self._started:
            if isinstance(packet, Challenge):
                self._challenged(packet)
            else:
                self._early.append(datagram)
        elif seal and isinstance(packet, Data | Beat):
            if seal.fresh or not self._skew:
                self.fresh, self._skew = True, packet.stamp / 1e6 - now
            self._started[0].heard(packet, now)

    def attend(self, now: float) -> None:
        """Raises `TooSlow` if the policy ends the feed."""
        if self._started:
            recovery, backlog = self._started
            recovery.attend(now)
            if recovery.out:
                items, recovery.out = recovery.out, []
                backlog.add(items, self.stamp(now))
        elif now >= self._hello_at:
            self._hello_at = now + HELLO_EVERY
            self._say(packets.hello(*self._cookies))

    def _challenged(self, challenge: Challenge) -> None:
        if self._cookies[challenge.by_group] != challenge.cookie:
            self._cookies[challenge.by_group], self._hello_at = challenge.cookie, 0.0

    def _say(self, packet: bytes) -> None:
        self._send(self._own.close(packet))
