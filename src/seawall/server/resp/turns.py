"""Times the turns of the loop in which native clients ask how much they may send."""

import asyncio
from time import monotonic

from seawall.admission.concurrency.loop_lag import LoopLag


class Turns:
    def __init__(self, loop_lag: LoopLag) -> None:
        self.requests = 0
        """Sessions add those that they read."""
        self._loop_lag = loop_lag
        self._timing = False

    def time(self, began: float, requests: int) -> None:
        """Until the engine has committed what this turn reads. A session began to read `requests` at `began`."""
        if not self._timing:
            self._timing, self.requests = True, requests
            loop = asyncio.get_running_loop()
            loop.call_soon(loop.call_soon, self._end, began)

    def _end(self, began: float) -> None:
        self._timing = False
        self._loop_lag.turned(monotonic() - began, self.requests)
