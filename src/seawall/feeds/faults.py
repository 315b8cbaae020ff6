"""What becomes of an exception in a feed's own code.

Whoever may have missed events by it is ended with `Unavailable`, and resumes from its position. Nobody else is touched.
"""

import logging

from seawall.base.throttled_log import ThrottledLog

FAILED = "the node failed on this feed: see its log"

_log = ThrottledLog(logging.getLogger("seawall"))


def log_fault(what: str) -> None:
    """Logs the exception that is being handled."""
    _log.exception("%s failed", what)
