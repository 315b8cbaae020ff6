"""Sets up a node's log, as text or as JSON. Warnings and uncaught exceptions go to it too."""

import asyncio
import json
import logging
import sys
import traceback
from collections import defaultdict
from datetime import UTC, datetime
from typing import Any

from seawall.base.throttled_log import ThrottledLog
from seawall.server.process.log_writer import LogWriter

log = logging.getLogger("seawall")

_STANDARD_ERROR = 2


class JsonLines(logging.Formatter):
    """Formats a record as one JSON object, with any extra `fields` that the record carries."""

    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        return json.dumps(fields, default=str)


class LoopFailures:
    """An event loop's exception handler. It throttles each place that raises, since a timer can fail on every tick.

    It leaves out the reprs of the callback and its arguments, which may hold users' values.
    """

    def __init__(self) -> None:
        self._by_place: defaultdict[object, ThrottledLog] = defaultdict(lambda: ThrottledLog(log))

    def __call__(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if (error := context.get("exception")) is None:
            self._by_place[None].error("%s", context["message"])
            return
        lines = [(frame.f_code, number) for frame, number in traceback.walk_tb(error.__traceback__)]
        self._by_place[type(error), *lines[-1:]].exception("a callback or a task failed", error=error)


def start(level: str, format: str) -> LogWriter:
    """Sends the process's log to standard error, and returns the handler."""
    handler = LogWriter(_STANDARD_ERROR)
    handler.setFormatter(
        JsonLines() if format == "json" else logging.Formatter("%(asctime)s %(levelname)s %(message)s")
    )
    logging.basicConfig(level=level.upper(), handlers=[handler])
    logging.captureWarnings(True)
    sys.excepthook = lambda kind, error, trace: log.error("the node failed", exc_info=error)
    sys.unraisablehook = lambda failure: log.error("a finalizer failed", exc_info=failure.exc_value)
    return handler
