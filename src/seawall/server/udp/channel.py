"""One stream of a topic's datagrams, and its members: one by unicast, or any number in a multicast group."""

import math
from typing import NamedTuple, Protocol, cast

from seawall.errors import Error
from seawall.feeds.batch import Cursor, between
from seawall.feeds.policies import Drop
from seawall.node.subscriptions.following import Followed
from seawall.server.udp.member import Member
from seawall.server.udp.pump import Packer, Pump
from seawall.wire.udp.alarm import Alarm, Clock
from seawall.wire.udp.asker import Asker, Path
from seawall.wire.udp.limits import Limits
from seawall.wire.udp.packets import epoch_tag
from seawall.wire.udp.seal import Seal
from seawall.wire.udp.sender import Sender

REPLAY_SECONDS = 0.25
REKEY_AFTER_S = 0.5
"""A group's next key is announced so long before it is used."""


class SealedPath(Path, Protocol):
    seal: Seal


class Shared(NamedTuple):
    """By all of a node's channels."""

    limits: Limits
    packer: Packer
    clock: Clock


class Channel:
    def __init__(self, first: Member, path: SealedPath, is_group: bool, shared: Shared) -> None:
        """It starts where its first member does, who must then join. A group's replay is kept short, for the rest."""
        self.members: dict[Member, Asker] = {}
        self._path, self._is_group, self._clock = path, is_group, shared.clock
        feed, limits = cast(Followed, first.feed), shared.limits
        cursor = _within(first.cursor, feed.head, limits.rate * REPLAY_SECONDS) if is_group else first.cursor
        self.sender = Sender(
            path, cursor.number, limits, lambda: (feed.hub.now(), epoch_tag(feed.source.epoch)), is_group
        )
        self._pump = Pump(feed, cursor, self, limits, shared.packer)
        self._alarm = Alarm(shared.clock)
        self._flush_at = self._rekey_at = math.inf
        self._next_seal: Seal | None = None
        self._next_is_known = False  # to a member that has left

    @property
    def keys(self) -> list[Seal]:
        """What a new member needs beside its own."""
        return list(filter(None, (self._path.seal, self._next_seal))) if self._is_group else []

    def join(self, member: Member, path: Path) -> int:
        """`path` leads to the member alone. Returns the piece from which it is to listen."""
        first = self.sender.welcome(member.cursor.number)
        self.members[member] = Asker(path, member, self._clock.time(), first, self.sender.sent)
        self._fit_members()
        self._arm()
        return first

    def leave(self, member: Member) -> None:
        del self.members[member]
        if not self.members:
            self._pump.close("")
            self._pump.link.close()
            self.sender.close()
            self._alarm.clear()
            return
        self._fit_members()
        if self._next_seal:
            self._next_is_known = True
        else:
            self._announce_key()
            self._arm()

    def asked(self, member: Member, ranges: list[range]) -> None:
        self.sender.asked(self.members[member], ranges, self._clock.time())
        self._arm()

    # As the pump's stream

    def flush(self) -> bool:
        now = self._clock.time()
        if (again := self.sender.flush(now)) is not None:
            self.wait(again - now)
        self._arm()
        return again is None

    def wait(self, seconds: float) -> None:
        self._flush_at = self._clock.time() + seconds
        self._pump.link.block()
        self._arm()

    def fail(self, error: Error) -> None:
        for member in list(self.members):
            member.end(error)

    def _max_lag(self, member: Member) -> int:
        """Only `drop` has a receiver skip what it asked to resume from."""
        options = member.options
        replayed = 0 if options.policy == "drop" or self._is_group else member.backlog
        return replayed + max(options.max_lag, Drop.default_max_lag if options.policy == "conflate" else 0)

    def _fit_members(self) -> None:
        self.sender.audience = len(self.members)
        self._pump.keep_within(
            max(map(self._max_lag, self.members)), _longest([m.options.max_age for m in self.members])
        )

    def _announce_key(self) -> None:
        """Whoever has left may have lost the right to listen."""
        self._next_seal, self._next_is_known = Seal.new(), False
        self._rekey_at = self._clock.time() + REKEY_AFTER_S
        for member in self.members:
            member.rekey(self._next_seal.id, self._next_seal.key)

    def _arm(self) -> None:
        self._alarm.set(min(self.sender.due, self._flush_at, self._rekey_at), self._ring)

    def _ring(self) -> None:
        now = self._clock.time()
        if self._next_seal and now >= self._rekey_at:
            self._path.seal, self._next_seal, self._rekey_at = self._next_seal, None, math.inf
            if self._next_is_known:
                self._announce_key()
        if now >= self._flush_at:  # by way of the hub, which gives all receivers their turns
            self._flush_at = math.inf
            self._pump.link.unblock()
            self._pump.wake()
        self.sender.attend(now)
        self._arm()


def _longest(ages: list[float]) -> float:
    return max(ages) if all(ages) else 0


def _within(cursor: Cursor, head: Cursor, size: float) -> Cursor:
    """The cursor, or else a later one that is about `size` from the head."""
    share = size / max(head.offset - cursor.offset, 1)
    return cursor if share >= 1 else between(cursor, head, head.number - int(share * (head.number - cursor.number)))
