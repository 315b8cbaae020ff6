"""POSTs alerts to the operator's URL, from a thread and a bounded queue, so that a slow hook cannot slow the node."""

import asyncio
import http.client
import logging
import threading
import urllib.error
import urllib.request
from collections import deque

import msgspec

from seawall.base import backoff
from seawall.base.throttled_log import ThrottledLog
from seawall.base.tls import client_context
from seawall.events import Alert

log = logging.getLogger("seawall.webhook")

MAX_QUEUED = 10_000
PER_POST = 500
TIMEOUT_S = 5.0
FIRST_PAUSE_S, MAX_PAUSE_S = 0.25, 30.0


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """Following one would turn the POST into a GET, which succeeds without the alerts."""

    def redirect_request(self, *arguments: object, **options: object) -> None:
        return None


class Webhook:
    """The body is `{"alerts": [...], "dropped": N}`, where N alerts before these did not fit the queue."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._opener = urllib.request.build_opener(_NoRedirects, urllib.request.HTTPSHandler(context=client_context()))
        self._queue: deque[Alert] = deque(maxlen=MAX_QUEUED)
        self._dropped = 0
        self._failures = ThrottledLog(log, interval_s=MAX_PAUSE_S)
        self._changed = threading.Condition()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def post(self, alerts: list[Alert]) -> None:
        with self._changed:
            self._dropped += max(0, len(self._queue) + len(alerts) - MAX_QUEUED)
            self._queue.extend(alerts)
            self._changed.notify()

    async def close(self) -> None:
        with self._changed:
            self._closing.set()
            self._changed.notify()
        await asyncio.to_thread(self._thread.join, 1)

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue or self._closing.is_set())
                alerts = [self._queue.popleft() for _ in range(min(PER_POST, len(self._queue)))]
                dropped, self._dropped = self._dropped, 0
            if not alerts or not self._deliver(msgspec.json.encode({"alerts": alerts, "dropped": dropped})):
                return

    def _deliver(self, body: bytes) -> bool:
        """Tries until the hook takes it. Returns false if the node stops first."""
        failures = 0
        while True:
            try:
                request = urllib.request.Request(self._url, body, {"Content-Type": "application/json"})
                self._opener.open(request, timeout=TIMEOUT_S).close()
                return True
            except (OSError, ValueError, http.client.HTTPException) as error:
                self._failures.warning("the alert webhook failed (%s); trying again", _cause(error))
            if self._closing.wait(backoff.doubled(failures, FIRST_PAUSE_S, MAX_PAUSE_S)):
                return False
            failures += 1


def _cause(error: Exception) -> object:
    """Not the error's own text, which can quote the URL and so a secret in it."""
    if isinstance(error, urllib.error.HTTPError):
        error.close()
        advice = ": redirects are not followed, so set alert_webhook to the final URL" if error.code < 400 else ""
        return f"HTTP {error.code}{advice}"
    return getattr(error, "reason", type(error).__name__)
