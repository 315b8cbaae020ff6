"""The gate's side of the handshake with a load balancer: its checks, and draining before a stop."""

import asyncio
import signal
import threading
from collections.abc import Callable
from time import monotonic
from types import FrameType
from typing import Literal

from seawall.admission.balancer import OneLine, Readiness, Report


class Balancer:
    """Answers a load balancer's HTTP and agent checks for one gate."""

    def __init__(self, overloaded: Callable[[], bool], agent: tuple[str, int] | None) -> None:
        self._readiness = Readiness()
        self._overloaded, self._agent = overloaded, agent
        self._listener: asyncio.Server | None = None
        self._hooked = self._started = False

    def report(self, checker: Literal["http", "agent"]) -> Report:
        if not self._hooked:
            self._hook()
        return self._readiness.report(checker, monotonic(), self._overloaded())

    async def start(self) -> None:
        """Opens the agent's port, if there is one. Raises `OSError`."""
        if self._agent and not self._started:
            (host, port), self._started = self._agent, True
            self._listener = await asyncio.get_running_loop().create_server(
                lambda: OneLine(self.report("agent").for_agent()), host, port, reuse_port=True
            )

    def drain(self) -> float:
        """Starts draining, and returns the seconds that the balancer needs to notice."""
        return self._readiness.drain(monotonic())

    def close(self) -> None:
        self._started = False
        if self._listener:
            self._listener.close()

    def _hook(self) -> None:
        """Delays SIGTERM until the drain is over, as a server stops listening before it tells its application."""
        self._hooked = True
        loop, theirs = asyncio.get_running_loop(), signal.getsignal(signal.SIGTERM)
        if not callable(theirs) or threading.current_thread() is not threading.main_thread():
            return

        def terminated(number: int, frame: FrameType | None) -> None:
            signal.signal(number, theirs)
            delay = self.drain()
            if loop.is_running():
                # While this worker finishes its requests, only those that still take new ones should answer the agent.
                loop.call_soon_threadsafe(loop.call_later, delay, self.close)
            if delay and loop.is_running():
                loop.call_soon_threadsafe(loop.call_later, delay, theirs, number, None)
            else:
                theirs(number, frame)

        signal.signal(signal.SIGTERM, terminated)
