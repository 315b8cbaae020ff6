"""Writes a node's log without ever making the node wait for whoever reads it."""

import logging
import os
import select
import stat
import threading
from collections import deque
from contextlib import suppress

from seawall.base.limits import MIB

MAX_BACKLOG_BYTES = MIB
FLUSH_WITHIN_S = 1.0


class LogWriter(logging.Handler):
    """Writes a line at once if the descriptor can take it, and otherwise leaves it for a thread.

    While the reader is stalled, lines past `MAX_BACKLOG_BYTES` are dropped, and a later line says how many.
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
