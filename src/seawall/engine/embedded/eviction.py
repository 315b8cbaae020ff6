"""Makes room in memory and under the logs' cap, in the order that `engine.room` gives.

Memory holds entries, and a few numbers for each topic. The disk holds those too, and the logs' events. The work is done
in short steps between commits. A step runs longer only if the writers have got well past a limit.
"""

import logging
from collections.abc import Callable, Iterator
from functools import partial

from seawall.base.limits import MIB
from seawall.base.names import shown
from seawall.base.quantities import format_size
from seawall.base.throttled_log import ThrottledLog
from seawall.engine import contract as ops
from seawall.engine.embedded.cursors import Cursors
from seawall.engine.embedded.logs import Log, Logs
from seawall.engine.embedded.maps import Maps
from seawall.engine.embedded.retention import STEP_BYTES, STEP_LOGS, Cut, Retention
from seawall.engine.embedded.store import Store
from seawall.engine.room import EVICTING_LOG_INTERVAL_S, Bounds, Evictions
from seawall.events import ALERTS

logger = logging.getLogger("seawall.engine")

STEP_ITEMS = 1000
MIN_CAP_BYTES = MIB
SPARED_TOPICS = 100
"""This many of the most recently used idle topics stay even in a full node, so that a new topic has some history."""
OVERRUN = 17 / 16
"""Past this multiple of a limit, a step goes on until the excess is gone."""

_ALERTS = ops.TOPICS, ALERTS.encode()


class Eviction:
    """Decides what to evict, removes it, and counts it."""

    def __init__(
        self,
        store: Store,
        maps: Maps,
        logs: Logs,
        cursors: Cursors,
        retention: Retention,
        bounds: Bounds,
        commit: Callable[[Callable[[], object]], object],
    ) -> None:
        """`commit` runs changes to the maps as one transaction, and raises the reason if that fails."""
        self.counts = Evictions()
        self.cap = self._spool_cap = bounds.log_bytes
        """The bytes that all logs together may hold."""
        self.disk_shortage = 0
        """The bytes that the disk lacked when it was last measured."""
        self._store, self._maps, self._logs, self._cursors, self._retention = store, maps, logs, cursors, retention
        self._bounds, self._commit = bounds, commit
        self._owed_to_disk = 0  # bytes of evictable entries still to be deleted for the disk's sake
        self._evicting, self._losing = ThrottledLog(logger, EVICTING_LOG_INTERVAL_S), ThrottledLog(logger)

    @property
    def used_memory(self) -> int:
        return self._maps.size + self._logs.size

    @property
    def due(self) -> bool:
        """Whether a limit is passed and there may be something to evict."""
        total = self._retention.total
        if total > self.cap and (self._logs.with_history or total > self._spool_cap):
            return True
        return self._maps.size + self._logs.size > self._bounds.max_memory and (
            self._maps.evictable_size > 0 or len(self._logs.maybe_idle) > SPARED_TOPICS
        )

    def fit_to_disk(self) -> None:
        """Sets the logs' cap from the disk's free space.

        Logs may grow to a quarter of the space that is free or already theirs. If they hold more than that, they are
        trimmed only as the disk runs out.
        """
        disk, total = self._store.disk, self._retention.total
        room = disk.spare + self._store.reusable_bytes()
        self.disk_shortage = max(0, disk.reserve - room)

        def cap_for(room: int) -> int:
            return min(self._bounds.log_bytes, max(MIN_CAP_BYTES, room // 4, min(total, room - disk.reserve)))

        self.cap = cap_for(room + total)
        self._spool_cap = cap_for(room + total + self._maps.evictable_size)  # those entries go before any spool

    def charge_disk_shortage(self) -> None:
        """Has `free_memory` evict as many bytes of entries as the disk lacks.

        Call it seldom, because a delete frees disk space only after the next checkpoint.
        """
        self._owed_to_disk = min(self.disk_shortage, self._maps.evictable_size)

    def free_memory(self) -> bool:
        """Evicts entries and idle topics, the least recently used first. Returns whether there is more to do."""
        limit = self._bounds.max_memory
        excess = self.used_memory - limit
        if excess <= 0 and not self._owed_to_disk:
            return False
        # Going a little below the limit spares the next few writes an eviction each.
        wanted = excess + min(limit // 64, MIB) if excess > 0 else 0
        urgent = self.used_memory - limit * OVERRUN
        entries, topics = self._maps.least_recently_used(), self._idle_topics()
        entry, topic = next(entries, None), next(topics, None) if wanted else None
        keys: dict[int, list[bytes]] = {}
        idle: list[Log] = []
        freed = count = 0
        while (entry or topic) and freed < max(wanted, self._owed_to_disk) and (count < STEP_ITEMS or freed < urgent):
            count += 1
            if topic and not (entry and entry.used <= topic.used):
                idle.append(topic)
                freed += topic.memory
                topic = next(topics, None) if freed < wanted else None
            elif entry:
                keys.setdefault(entry.db, []).append(entry.key)
                freed += entry.size
                entry = next(entries, None)
        if topic:
            self._logs.put_back(topic)
        for log in idle:
            self._forget(log)
        if keys:
            self._commit(partial(self._maps.evict, keys))
            self.counts.evicted_keys += count - len(idle)
        self._owed_to_disk = max(0, self._owed_to_disk - freed) if entry else 0
        if count:
            what = f"max_memory, {format_size(limit)}," if wanted else "the disk"
            self._evicting.warning("%s is full: evicting the least recently used cached results and idle topics", what)
        return bool(count)

    def _idle_topics(self) -> Iterator[Log]:
        """Takes topics off `maybe_idle`, and yields those that are idle. One in use is listed again when that ends."""
        candidates = self._logs.maybe_idle
        while len(candidates) > SPARED_TOPICS:
            log, _ = candidates.popitem(last=False)
            if not (log.followed or log.pin is not None or log.key == _ALERTS or self._cursors.remembers(log)):
                yield log

    def _forget(self, topic: Log) -> None:
        self._logs.forget(topic)
        self._retention.drop(topic)
        self.counts.evicted_topics += 1

    def enforce_cap(self) -> bool:
        """Trims history that nobody waits for, and only then spools. Returns whether there is more to do."""
        retention, candidates = self._retention, self._logs.with_history
        while retention.total > self.cap:
            if not retention.bury():
                if not candidates:
                    break
                self._trim_history()
            if self.cap < retention.total <= self.cap * OVERRUN:
                return True
        while retention.total > self._spool_cap:
            self._trim_spool()
        return False

    def _wanted(self, cap: int) -> int:
        return self._retention.total - cap + min(STEP_BYTES, cap // 64)

    def _trim_history(self) -> None:
        """Trims a step's worth of events that no receiver waits for, from the least recently used logs.

        A log with no more of those leaves `with_history`. It is listed again when it grows or a receiver moves on.
        """
        candidates, wanted = self._logs.with_history, min(self._wanted(self.cap), STEP_BYTES)
        cuts: dict[Log, Cut] = {}
        spent = []
        for log in candidates:
            pins = (log.head, log.pin, self._cursors.lowest(log))
            cut = self._retention.cut_oldest(log, wanted, min(pin for pin in pins if pin is not None))
            cuts[log] = cut
            wanted -= cut.offset - log.start_offset
            if log.start < cut.start < log.head:  # it may have more history to trim
                break
            spent.append(log)
            if wanted <= 0 or len(cuts) >= STEP_LOGS:
                break
        self.counts.evicted_history_events += self._retention.apply(cuts)
        for log in spent:
            candidates.pop(log, None)

    def _trim_spool(self) -> None:
        """Trims the largest log, so that one stalled receiver does not cost the others their few unread events."""
        log = self._retention.largest()
        cut = self._retention.cut_oldest(log, min(self._wanted(self._spool_cap), log.size // 2 + 1), log.head)
        self.counts.evicted_spool_events += self._retention.apply({log: cut})
        cure = "raise log_bytes" if self._spool_cap == self._bounds.log_bytes else "free some disk space"
        self._losing.warning(
            "the logs are full at %s, so receivers of %s lose unread events: %s, or remove receivers that are gone",
            *(format_size(self._spool_cap), shown(log.key[1]), cure),
        )
