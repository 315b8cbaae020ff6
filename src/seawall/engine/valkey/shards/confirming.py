"""Waits until a round of writes is on enough replicas that could be promoted.

`WAIT` counts every replica, even one that would never replace its primary. If a shard may have such a replica, INFO is
sent after the `WAIT` to tell them apart: when `WAIT` answers n, the round is on the n replicas with the highest
offsets.
"""

from collections.abc import Callable, Sequence
from typing import Any

from seawall.engine.valkey.net.address import Endpoint
from seawall.engine.valkey.net.connection import Connection, Replies, pack
from seawall.engine.valkey.net.info import Info
from seawall.engine.valkey.shards.replicas import Link, links_of

WAIT_MS = 250

_INFO = pack(("INFO", "replication"))
_REMEMBERED = 16

WhyNoCopy = Callable[[Endpoint, Sequence[Endpoint]], str]
"""Given a replica and all that are connected, says why it does not count as a copy. Empty if it does."""


class Confirming:
    """Tracks which of a shard's replicas count as copies, and confirms writes against only those."""

    def __init__(self, why_no_copy: WhyNoCopy) -> None:
        self.copies = 0
        """How many of the connected replicas count."""
        self.uncounted: dict[Endpoint, str] = {}
        """The connected replicas that do not count, each with the reason."""
        self._why_no_copy = why_no_copy
        self._lately_uncounted: list[Endpoint] = []

    def update(self, links: Sequence[Link]) -> None:
        """Recounts the copies from the primary's list of its replicas."""
        connected = list(dict.fromkeys(link.endpoint for link in links))
        self.uncounted = {each: why for each in connected if (why := self._why_no_copy(each, connected))}
        self.copies = len(connected) - len(self.uncounted)
        # Remember uncounted replicas that left: one can return and acknowledge a round before the next update.
        left = [each for each in self._lately_uncounted if each not in connected]
        self._lately_uncounted = [*left[-_REMEMBERED:], *self.uncounted]

    def send(self, connection: Connection, commands: list[bytes], wanted: int, then: Replies) -> None:
        """Sends `commands`, and waits for `wanted` replicas that count. With no commands, it just waits again.

        `then` gets the commands' replies and one more item: how many such replicas have the writes, or an error.
        """
        if commands and self.copies >= wanted and not self._lately_uncounted:
            connection.send([*commands, pack(("WAIT", wanted, WAIT_MS))], then)
        else:
            self._wait_and_count(connection, commands, wanted, wanted, then)

    def _wait_and_count(
        self, connection: Connection, commands: list[bytes], asked: int, wanted: int, then: Replies
    ) -> None:
        """Waits for `asked` replicas of any kind. If some that do not count made up the number, waits for one more."""

        def answered(replies: list[Any] | None) -> None:
            if replies is None:
                then(None)
                return
            *results, acknowledged, info = replies
            if type(acknowledged) is not int or type(info) is not bytes:
                then([*results, info if type(acknowledged) is int else acknowledged])
                return
            copies = self._copies_among(links_of(Info(info, connection.endpoint)), acknowledged)
            if copies >= wanted or acknowledged < asked:
                then([*results, copies])
            else:
                self._wait_and_count(connection, [], acknowledged + 1, wanted, lambda end: then(end and results + end))

        connection.send([*commands, pack(("WAIT", asked, WAIT_MS)), _INFO], answered)

    def _copies_among(self, links: Sequence[Link], acknowledged: int) -> int:
        """How many of the `acknowledged` replicas with the highest offsets count as copies."""
        self.update(links)
        counted = [(-link.offset, link.endpoint not in self.uncounted) for link in links if link.online]
        return sum(counts for _, counts in sorted(counted)[:acknowledged])  # a tie goes to the uncounted replica
