"""One subscription's datagrams, from the first hello on: opened, put in order, and passed to the backlog."""

from collections import deque
from collections.abc import Callable
from random import Random

from seawall.client.udp.backlog import Backlog
from seawall.wire.udp import packets
from seawall.wire.udp.packets import NO_COOKIE, Beat, Challenge, Data
from seawall.wire.udp.recovery import Recovery
from seawall.wire.udp.seal import ID, Seal

HELLO_EVERY_S = 0.05
GROUP_KEYS = 3
_EARLY = 1024


class Tuner:
    """Answers the node's challenges, decrypts datagrams, and passes them through `Recovery` to the backlog."""

    def __init__(self, seal: Seal, send: Callable[[bytes], object], rng: Random) -> None:
        self.fresh = False
        """Set whenever a datagram arrives that is not a replay. The subscription clears it, to detect silence."""
        self._own, self._send, self._rng = seal, send, rng
        self._seals = {seal.id: seal}
        self._cookies = [NO_COOKIE, NO_COOKIE]
        self._hello_at = 0.0
        self._epochs: deque[int] = deque(maxlen=2)  # the previous epoch's datagrams may still arrive
        self._early: deque[bytes] = deque(maxlen=_EARLY)  # came before the node's reply, their key or epoch
        self._started: tuple[Recovery, Backlog] | None = None

    @property
    def due(self) -> float:
        """When to call `attend`."""
        return self._started[0].due if self._started else self._hello_at

    def add_key(self, id: bytes, key: bytes, now: float) -> None:
        self._seals[id] = Seal(id, key)
        if len(self._seals) > 1 + GROUP_KEYS:
            del self._seals[list(self._seals)[1]]
        self._hear_early(now)

    def add_epoch(self, epoch: bytes, now: float) -> None:
        self._epochs.append(packets.epoch_tag(epoch))
        self._hear_early(now)

    def start(self, seq: int, timeout_s: float, backlog: Backlog, now: float) -> None:
        self._started = Recovery(seq, backlog.after, timeout_s, self._say, self._rng), backlog
        self._hear_early(now)

    def mute(self, seconds: float, now: float) -> None:
        if self._started:
            self._started[0].mute(seconds, now)

    def heard(self, datagram: bytes, now: float) -> None:
        """Takes one datagram. Call `attend` once all those that are waiting have been read."""
        seal = self._seals.get(datagram[ID])
        packet = packets.parse(opened) if seal and (opened := seal.open(datagram)) else None
        if isinstance(packet, Challenge):
            self._challenged(packet)
        elif seal and self._started and isinstance(packet, Data | Beat) and packet.epoch in self._epochs:
            recovery, backlog = self._started
            if seal.fresh or not backlog.skew:
                self.fresh, backlog.skew = True, packet.stamp / 1e6 - now
            recovery.heard(packet, now)
        elif packet or not seal:
            self._early.append(datagram)

    def attend(self, now: float) -> None:
        """Sends the hello or NAKs that are due, and passes messages on.

        Raises `TooSlow` if the policy ends the feed.
        """
        if self._started:
            recovery, backlog = self._started
            recovery.attend(now)
            if recovery.out:
                items, recovery.out = recovery.out, []
                backlog.add(items, now)
        elif now >= self._hello_at:
            self._hello_at = now + HELLO_EVERY_S
            self._say(packets.hello(*self._cookies))

    def _hear_early(self, now: float) -> None:
        for _ in range(len(self._early)):
            self.heard(self._early.popleft(), now)

    def _challenged(self, challenge: Challenge) -> None:
        if self._cookies[challenge.by_group] != challenge.cookie:
            self._cookies[challenge.by_group], self._hello_at = challenge.cookie, 0.0

    def _say(self, packet: bytes) -> None:
        self._send(self._own.close(packet))
