"""Reports unexpected exceptions in the feeds' own code.

A receiver that may have missed events because of one is ended with `Unavailable`, and its client resumes from its
position. Other receivers are not affected.
"""

import logging

from seawall.base.throttled_log import ThrottledLog

FAILED = "the node failed on this feed: see its log"

_log = ThrottledLog(logging.getLogger("seawall"))


class CutOff(str):
    """The reason for closing a receiver or its connection, when the node chose to end it. Alerts count these."""


def log_fault(what: str) -> None:
    """Logs the exception that is being handled."""
    _log.exception("%s failed", what)
