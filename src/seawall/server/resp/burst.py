"""Delays small replies to lookups until the end of the loop's turn, and sends them together.

If each were written between two lookups, it would have to wake a client that had just gone back to sleep.
"""

import asyncio
from typing import Protocol

MAX_WAITING = 256


class Answerer(Protocol):
    def answer(self, frames: list[bytes]) -> None: ...


class Burst:
    """The replies that are due, for all connections. They are sent early once `MAX_WAITING` sessions have one."""

    def __init__(self) -> None:
        self._due: list[tuple[Answerer, list[bytes]]] = []

    def add(self, session: Answerer, frames: list[bytes]) -> None:
        self._due.append((session, frames))
        if (waiting := len(self._due)) == 1:
            asyncio.get_running_loop().call_soon(self._send)
        elif waiting == MAX_WAITING:
            self._send()

    def _send(self) -> None:
        due, self._due = self._due, []
        for session, frames in due:
            session.answer(frames)
