"""Tells of each change of a receiver's state: on the alerts topic, in the log, and to whoever else listens.

The topic gets every alert. The log gets a few lines, and then a count of the rest.
"""

import logging
from collections.abc import Callable

import msgspec

from seawall.engine import contract as ops
from seawall.events import ALERTS, Alert
from seawall.node.calls import ignore
from seawall.wire.limits import MAX_TIMEOUT
from seawall.wire.names import shown

log = logging.getLogger("seawall.receivers")

LINES = 10
LINES_EVERY = 10_000_000
_BATCH = 500


class Alerts:
    def __init__(self, engine: ops.Engine) -> None:
        self.listeners: list[Callable[[list[Alert]], None]] = []
        self.cut_offs = 0
        self._engine = engine
        self._pending: list[Alert] = []
        self._lines = self._unlogged = self._period_began = 0

    def raise_alert(self, alert: Alert) -> None:
        self.cut_offs += _is_cut_off(alert)
        if is_notable(alert):
            self._log(alert)
        self._pending.append(alert)
        if len(self._pending) >= _BATCH:
            self._publish()

    def tick(self) -> None:
        if self._pending:
            self._publish()
        if self._lines and self._engine.now() - self._period_began >= LINES_EVERY:
            if self._unlogged:
                log.warning("%d more changes of state are on the topic %s", self._unlogged, ALERTS)
            self._lines = self._unlogged = 0

    def _log(self, alert: Alert) -> None:
        if self._lines >= LINES:
            self._unlogged += 1
            return
        if not self._lines:
            self._period_began = self._engine.now()
        self._lines += 1
        r = alert.receiver
        level = logging.WARNING if r.state == "slow" or _is_cut_off(alert) else logging.INFO
        if r.kind in ("node", "replica"):
            log.log(level, "the %s at %s is %s: %s", r.kind, r.address, r.state, r.reason)
            return
        who = f"receiver {shown(r.name) if r.name else r.id} at {r.address} of {r.kind} {shown(r.feed)}"
        counts = f"{r.policy}; delivered {r.delivered}, conflated {r.conflated}, lost {r.lost}, behind {r.lag_events}"
        extra = {"fields": {"receiver": msgspec.to_builtins(r)}}
        log.log(level, "%s is %s: %s (%s)", who, r.state, r.reason, counts, extra=extra)

    def _publish(self) -> None:
        alerts, self._pending = self._pending, []
        keys = [f"{alert.receiver.node} {alert.receiver.id}".lstrip().encode() for alert in alerts]
        append = ops.Append(ALERTS.encode(), list(map(msgspec.json.encode, alerts)), keys)
        self._engine.write([append], ignore, MAX_TIMEOUT)
        for listener in self.listeners:
            listener(alerts)


def is_notable(alert: Alert) -> bool:
    """Receivers that simply came and went would crowd out the rest."""
    return _is_cut_off(alert) or "slow" in (alert.previous, alert.receiver.state)


def _is_cut_off(alert: Alert) -> bool:
    return alert.receiver.reason.startswith("cut off")
