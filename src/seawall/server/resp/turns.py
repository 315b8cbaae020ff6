"""Times the turns of the loop in which native clients ask how much they may send."""

import asyncio
from time import monotonic

from seawall.admission.concurrency.loop_lag import LoopLag


class Turns:
    """Reports each such turn's duration and its count of requests to `LoopLag`, which sizes the clients' windows."""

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
