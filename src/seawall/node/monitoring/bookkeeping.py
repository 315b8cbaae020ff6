"""Keeps statistics and reports from failing the work that they describe.

Hot keys, the meter, traffic, the overview and alerts are all called through here. A fault in one of them is logged, and
costs at most some figures.
"""

import logging
from collections.abc import Callable
from typing import TypeVarTuple

from seawall.base.throttled_log import ThrottledLog

Arguments = TypeVarTuple("Arguments")

_faults = ThrottledLog(logging.getLogger("seawall"))


def log_fault() -> None:
    """Logs the exception being handled. Hot paths call this from their own `try`, which is cheaper than `record`."""
    _faults.exception("the node's bookkeeping failed, so some of its figures may be off; no request was affected")


def record(note: Callable[[*Arguments], object], *arguments: *Arguments) -> None:
    """Calls `note`, and logs any exception instead of raising it."""
    try:
        note(*arguments)
    except Exception:
        log_fault()
