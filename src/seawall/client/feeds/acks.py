"""Stores a durable receiver's position on the node."""

import asyncio
from typing import Any

from seawall.base.futures import done, optional
from seawall.client.connection.session import Session


class Acks:
    """Sends one durable receiver's acknowledgements, and skips a position that is stored or on its way."""

    def __init__(self, session: Session, topic: bytes, durable: bytes) -> None:
        self._session, self._topic, self._durable = session, topic, durable
        self._sent: tuple[str, asyncio.Future[Any]] | None = None
        self._next: tuple[int, str] | None = None

    def store(self, claim: int, position: str | None) -> asyncio.Future[Any]:
        """Sends the position. The future is done once the node has stored it."""
        if position is not None and not self._covers(position):
            arguments = self._topic, self._durable, claim, position
            self._sent = position, optional(self._session.call(b"SW.ACK", arguments, True, None))
        return optional(asyncio.shield(self._sent[1])) if self._sent else done()

    def keep_up(self, claim: int, position: str | None) -> bool:
        """Stores the position in the background, one request at a time. Returns whether to call again."""
        if self._sent and not self._sent[1].done():
            return True
        if position is None or self._covers(position):
            return False
        self.store(claim, position)
        return True

    def store_in_turn(self, claim: int, position: str) -> None:
        """Stores the position after the request under way, if any. It is for a caller with no timer for `keep_up`.

        Only the newest waiting position is sent, and it is sent even if the caller has gone by then.
        """
        waiting, self._next = self._next, (claim, position)
        if waiting:
            return
        if self._sent and not self._sent[1].done():
            self._sent[1].add_done_callback(lambda _: self._store_next())
        else:
            self._store_next()

    def _store_next(self) -> None:
        due, self._next = self._next, None
        if due and not self._session.closed:
            self.store(*due)

    def _covers(self, position: str) -> bool:
        """Whether this position was the last one sent, and that request has not failed."""
        if not self._sent:
            return False
        sent, answer = self._sent
        return sent == position and not (answer.done() and answer.exception())
