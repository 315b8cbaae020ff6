"""The work that all connections share in one turn of the loop: timing the turn, and sending its small replies."""

# mypyc: compile

import asyncio
from abc import abstractmethod
from time import monotonic
from typing import Final, final

from mypy_extensions import trait

from seawall.admission.concurrency.loop_lag import LoopLag

MAX_WAITING: Final = 256


@final
class Turns:
    """Times the turns in which native clients ask how much they may send.

    It reports each one's duration and its count of requests to `LoopLag`, which sizes the clients' windows.
    """

    def __init__(self, loop_lag: LoopLag) -> None:
        self.requests = 0
        """The requests read in the turn that is being timed. Each session adds its own."""
        self._loop_lag = loop_lag
        self._timing = False

    def time(self, began: float, requests: int) -> None:
        """Starts timing, unless it has begun. A session began to read its `requests` at the monotonic time `began`.

        The timing ends two turns later, by when the engine has committed what this turn read.
        """
        if not self._timing:
            self._timing, self.requests = True, requests
            loop = asyncio.get_running_loop()
            loop.call_soon(loop.call_soon, self._end, began)

    def _end(self, began: float) -> None:
        self._timing = False
        self._loop_lag.turned(monotonic() - began, self.requests)


@trait
class Answerer:
    """A session whose replies a `Burst` can hold."""

    __slots__ = ()

    @abstractmethod
    def answer(self, frames: list[bytes]) -> None: ...


@final
class Burst:
    """Delays small replies to lookups until the end of the turn, and sends them together.

    If each were written between two lookups, it would have to wake a client that had just gone back to sleep. They are
    sent early once `MAX_WAITING` sessions have one.
    """

    def __init__(self) -> None:
        self._call_soon = asyncio.get_running_loop().call_soon
        self._sessions: list[Answerer] = []
        self._replies: list[list[bytes]] = []

    def add(self, session: Answerer, frames: list[bytes]) -> None:
        self._sessions.append(session)
        self._replies.append(frames)
        if (waiting := len(self._sessions)) == 1:
            self._call_soon(self._send)
        elif waiting == MAX_WAITING:
            self._send()

    def _send(self) -> None:
        sessions, replies = self._sessions, self._replies
        self._sessions, self._replies = [], []
        for at, session in enumerate(sessions):
            session.answer(replies[at])
