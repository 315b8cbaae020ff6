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
"""A new group starts at most this much sending time behind the head, since later members must wait for it."""
REKEY_AFTER_S = 0.5
"""How long before its use a group's next key is announced."""


class SealedPath(Path, Protocol):
    """A path that encrypts with `seal`, which can be replaced."""

    seal: Seal


class Shared(NamedTuple):
    """What all of a node's channels share."""

    limits: Limits
    packer: Packer
    clock: Clock


class Channel:
    """Joins a `Pump`, which reads the feed, to a `Sender`, and manages the stream's members, timer and group key."""

    def __init__(self, first: Member, path: SealedPath, is_group: bool, shared: Shared) -> None:
        """Starts at the cursor of `first`, which must then `join`. For a group, see `REPLAY_SECONDS`."""
        self.members: dict[Member, Asker] = {}
        self._path, self._is_group, self._clock = path, is_group, shared.clock
        feed, limits = cast(Followed, first.feed), shared.limits
        cursor = _within(first.cursor, feed.head, limits.rate * REPLAY_SECONDS) if is_group else first.cursor
        self.sender = Sender(path, cursor.number, limits, lambda: (feed.hub.now(), epoch_tag(feed.epoch)), is_group)
        self._pump = Pump(feed, cursor, self, limits, shared.packer)
        self._alarm = Alarm(shared.clock)
        self._flush_at = self._rekey_at = math.inf
        self._next_seal: Seal | None = None
        self._next_is_known = False  # whether a member that has left was told the next key

    @property
    def keys(self) -> list[Seal]:
        """The group keys that a new member needs: the current one, and the next if that has been announced."""
        return list(filter(None, (self._path.seal, self._next_seal))) if self._is_group else []

    def join(self, member: Member, path: Path) -> int:
        """Adds a member, which `path` reaches by unicast.

        Returns the number of the first piece that it should expect.
        """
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
        """Handles a member's NAK for these ranges of pieces."""
        self.sender.asked(self.members[member], ranges, self._clock.time())
        self._arm()

    # The `Stream` protocol, which the pump calls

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
        """How far the pump may fall behind before skipping, for this member's sake.

        A unicast member may also be replayed all that it resumed from, unless its policy is `drop`.
        """
        options = member.options
        replayed = 0 if options.policy == "drop" or self._is_group else member.backlog
        return replayed + max(options.max_lag, Drop.default_max_lag if options.policy == "conflate" else 0)

    def _fit_members(self) -> None:
        self.sender.audience = len(self.members)
        self._pump.keep_within(
            max(map(self._max_lag, self.members)), _longest([m.options.max_age for m in self.members])
        )

    def _announce_key(self) -> None:
        """Sends the members a new key, because one that has left may have lost the right to listen."""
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
        if now >= self._flush_at:  # the pump flushes in its turn, so that other receivers get theirs
            self._flush_at = math.inf
            self._pump.link.unblock()
            self._pump.wake()
        self.sender.attend(now)
        self._arm()


def _longest(ages: list[float]) -> float:
    """The most lenient `max_age`, where 0 means no limit."""
    return max(ages) if all(ages) else 0


def _within(cursor: Cursor, head: Cursor, size: float) -> Cursor:
    """The cursor, or else a later one that is about `size` from the head."""
    share = size / max(head.offset - cursor.offset, 1)
    return cursor if share >= 1 else between(cursor, head, head.number - int(share * (head.number - cursor.number)))
