"""Sends the replies to one turn's reads together, at its end.

Written one by one between the lookups, each would have to wake a client that had just gone back to sleep.
"""

import asyncio
from typing import Protocol


class Answerer(Protocol):
    def answer(self, frames: list[bytes]) -> None: ...


class Burst:
    def __init__(self) -> None:
        self._due: list[tuple[Answerer, list[bytes]]] = []

    def add(self, session: Answerer, frames: list[bytes]) -> None:
        if not self._due:
            asyncio.get_running_loop().call_soon(self._send)
        self._due.append((session, frames))

    def _send(self) -> None:
        due, self._due = self._due, []
        for session, frames in due:
            session.answer(frames)
