"""Sends the small replies to one turn's reads together, at its end or once they are many.

Written one by one between the lookups, each would have to wake a client that had just gone back to sleep.
"""

import asyncio
from typing import Protocol

MAX_WAITING = 256


class Answerer(Protocol):
    def answer(self, frames: list[bytes]) -> None: ...


class Burst:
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
