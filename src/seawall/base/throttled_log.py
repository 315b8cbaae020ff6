"""Logging for trouble that can repeat thousands of times a second."""

import logging
import math
from collections.abc import Callable
from time import monotonic

INTERVAL_S = 10.0


class ThrottledLog:
    """Writes at most one line in each interval, and says in the next line how many it left out.

    Use one for each kind of trouble, so that a frequent kind cannot hide a rare one.
    """

    __slots__ = ("_clock", "_interval_s", "_left_out", "_logged_at", "_logger")

    def __init__(
        self, logger: logging.Logger, interval_s: float = INTERVAL_S, clock: Callable[[], float] = monotonic
    ) -> None:
        self._logger, self._interval_s, self._clock = logger, interval_s, clock
        self._logged_at = -math.inf
        self._left_out = 0

    def warning(self, message: str, *arguments: object) -> None:
        self._log(logging.WARNING, message, arguments, exc_info=False)

    def error(self, message: str, *arguments: object) -> None:
        self._log(logging.ERROR, message, arguments, exc_info=False)

    def exception(self, message: str, *arguments: object, error: BaseException | None = None) -> None:
        """Logs an error with the traceback of `error`, which is by default the exception that is being handled."""
        self._log(logging.ERROR, message, arguments, exc_info=error or True)

    def _log(self, level: int, message: str, arguments: tuple[object, ...], exc_info: BaseException | bool) -> None:
        now = self._clock()
        if now - self._logged_at < self._interval_s:
            self._left_out += 1
            return
        if self._left_out:
            message += f" ({self._left_out:,} more like this since the last)"
        self._logged_at, self._left_out = now, 0
        self._logger.log(level, message, *arguments, exc_info=exc_info)
