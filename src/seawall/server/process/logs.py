"""Sets up a node's log, as text or as JSON. Warnings and uncaught exceptions go to it too."""

import asyncio
import json
import logging
import os
import select
import stat
import sys
import threading
import traceback
from collections import defaultdict, deque
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from seawall.base import build
from seawall.base.limits import MIB
from seawall.base.throttled_log import ThrottledLog

MAX_BACKLOG_BYTES = MIB
FLUSH_WITHIN_S = 1.0

log = logging.getLogger("seawall")

_STANDARD_ERROR = 2


class LogWriter(logging.Handler):
    """Writes a line at once if the descriptor can take it, and otherwise leaves it for a thread.

    So the node never waits for whoever reads its log. While that reader is stalled, lines past `MAX_BACKLOG_BYTES` are
    dropped, and a later line says how many.
    """

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self._descriptor = descriptor
        self._is_file = stat.S_ISREG(os.fstat(descriptor).st_mode)
        self._backlog: deque[bytes] = deque()
        self._backlog_bytes = self._dropped = 0
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.write_line(self.format(record))
        except Exception:
            self.handleError(record)

    def write_line(self, text: str) -> None:
        """Writes the text as it is, whatever the log's level and format."""
        line = _encoded(text)
        with self._changed:
            if not self._backlog and self._can_write_at_once(line):
                self._write(line)
            elif self._dropped or self._backlog_bytes >= MAX_BACKLOG_BYTES:
                self._dropped += 1
            else:
                self._queue(line)

    def flush(self) -> None:
        """Waits up to `FLUSH_WITHIN_S` for the backlog to be written. `logging` calls this as the process exits."""
        with self._changed:
            self._changed.wait_for(lambda: not self._backlog, FLUSH_WITHIN_S)

    def _can_write_at_once(self, line: bytes) -> bool:
        return self._is_file or (len(line) <= select.PIPE_BUF and bool(select.select([], [self._descriptor], [], 0)[1]))

    def _queue(self, line: bytes) -> None:
        self._backlog.append(line)
        self._backlog_bytes += len(line)
        self._changed.notify_all()
        if not self._thread:
            self._thread = threading.Thread(target=self._write_backlog, name="log", daemon=True)
            self._thread.start()

    def _write_backlog(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._backlog)
            self._write(self._backlog[0])  # it stays in the backlog meanwhile, so that no later line overtakes it
            with self._changed:
                self._backlog_bytes -= len(self._backlog.popleft())
                if self._dropped and not self._backlog:
                    message = f"dropped {self._dropped:,} lines of the log, because nothing was reading it"
                    record = logging.LogRecord("seawall", logging.WARNING, "", 0, message, None, None)
                    self._queue(_encoded(self.format(record)))
                    self._dropped = 0
                self._changed.notify_all()

    def _write(self, line: bytes) -> None:
        with suppress(OSError):  # if the log is closed or its disk is full, there is nowhere to report that
            while line:
                try:
                    line = line[os.write(self._descriptor, line) :]
                except BlockingIOError:  # another process made the descriptor non-blocking
                    select.select([], [self._descriptor], [])


def _encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace") + b"\n"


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

    def name_the_build_first(record: logging.LogRecord) -> bool:
        """This waits for the first record, so that a node that cannot start prints only its reason."""
        handler.removeFilter(name_the_build_first)
        log.info("this is %s", build.version_line())
        return True

    handler.addFilter(name_the_build_first)
    logging.basicConfig(level=level.upper(), handlers=[handler])
    logging.captureWarnings(True)
    sys.excepthook = lambda kind, error, trace: log.error("the node failed", exc_info=error)
    sys.unraisablehook = lambda failure: log.error("a finalizer failed", exc_info=failure.exc_value)
    return handler
