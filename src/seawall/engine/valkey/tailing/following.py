"""The logs that this node follows, and the announcements by which nodes tell each other of confirmed entries.

A writer announces an entry only after its `WAIT`, and only if another node follows the log. An announcement can be lost
or late, so maintenance also polls for changes.
"""

from collections import defaultdict
from functools import partial

import msgspec

from seawall.engine import contract as ops
from seawall.engine.guarded_listener import GuardedListener
from seawall.engine.valkey.execute.backlog import News
from seawall.engine.valkey.execute.dispatcher import Dispatcher
from seawall.engine.valkey.partitions import Partition, log_name, partition_of
from seawall.engine.valkey.routing.channels import Channels
from seawall.engine.valkey.tailing.entries import Entry, Report
from seawall.engine.valkey.tailing.followed import Followed, Tail
from seawall.engine.valkey.tailing.patterns import Patterns
from seawall.engine.valkey.tailing.pins import Pins
from seawall.engine.valkey.tailing.repair import Repair
from seawall.engine.valkey.tailing.ring import HISTORY_BYTES, Rings

ANNOUNCED_BYTES = 64 * 1024
"""The most bytes of entries' bodies in one announcement. Followers read the rest from Valkey, at their own pace."""

PATTERNS_CHANNEL = b"patterns"

Announced = tuple[int, int, int, Entry]
"""One entry of an announcement: the partition's index, the log's birth, the era, and the entry."""

_encode = msgspec.msgpack.Encoder().encode
_decode_announcement = msgspec.msgpack.Decoder(list[Announced]).decode
_decode_heads = msgspec.msgpack.Decoder(dict[bytes, int]).decode


class Following:
    """The logs that this node follows by name or by pattern."""

    listener: ops.Listener

    def __init__(self, dispatcher: Dispatcher, channels: Channels, ring_bytes: int) -> None:
        self.logs: dict[bytes, Followed] = {}
        self.patterns = Patterns()
        self.repair = Repair(dispatcher, self.break_off)
        self._dispatcher, self._channels, self._partitions = dispatcher, channels, dispatcher.partitions
        self.pins = Pins(dispatcher)
        self.map_count = 0
        self._rings = Rings(ring_bytes)
        self._unnamed: dict[Followed, None] = {}  # heard only for patterns
        self._raised: dict[Followed, None] = {}  # logs whose raised pins are not yet stored
        dispatcher.backlog.on_news = self._confirmed

    def start(self, listener: ops.Listener) -> None:
        def break_off(log: ops.LogId, reason: str) -> None:
            if followed := self.find(log):
                self.break_off(followed, reason)

        self.listener = GuardedListener(listener, break_off)

    def find(self, log: ops.LogId) -> Followed | None:
        return self.logs.get(log_name(log))

    def open(self, log: ops.LogId) -> Followed:
        """Prepares a log for a `Follow` that is about to be sent.

        Call `opened` when that has ended, however it ends.
        """
        followed = self.find(log) or self._add(log)
        for tail in followed.tails.values():
            self.pins.rejoin(tail.partition, followed.name, may_have_pin=not followed.ring)
        followed.openers += 1
        followed.registered = True
        if not followed.subscribed:
            followed.subscribed = True
            self._channels.subscribe(followed.home, followed.name, partial(self._announced, followed))
        return followed

    def opened(self, followed: Followed, succeeded: bool) -> None:
        followed.openers -= 1
        if succeeded:
            followed.by_name = True
            self._unnamed.pop(followed, None)
        elif not followed.by_name and followed.pin is None and followed.alive:
            self.release(followed.log)

    def pin(self, log: ops.LogId, after: int) -> None:
        """Keeps the events after number `after`. A new or lowered pin is stored at once, and a raised one by `tidy`."""
        if not (followed := self.find(log)):
            return
        followed.pin = after
        if followed.ring:
            followed.ring.trim(HISTORY_BYTES, after)
        elif followed.stored_pin is not None and after >= followed.stored_pin:
            self._raised[followed] = None
        elif followed.registered or after < followed.tail.number:
            followed.stored_pin, followed.registered = after, True
            self.pins.store_now(followed.home, followed.name, after)

    def release(self, log: ops.LogId) -> None:
        """Stops following a log by name. The node still hears it while a pattern matches it."""
        if followed := self.find(log):
            followed.by_name, followed.pin = False, None
            if followed.openers:
                return
            if self._matched(followed):
                self._leave(followed)
                self._unnamed[followed] = None
            else:
                self._remove(followed)

    def break_off(self, followed: Followed, reason: str) -> None:
        """Stops following a log, and tells the listener that its feed must start again."""
        if followed.alive:
            self._remove(followed)
            self.listener.broken(followed.log, reason)

    def break_all(self, partition: Partition, reason: str) -> None:
        for followed in [each for each in self.logs.values() if partition.index in each.tails]:
            self.break_off(followed, reason)
        if self.patterns:
            self.listener.broken(None, reason)

    def hear_patterns(self, wanted: bool) -> None:
        for partition in self._partitions:
            if wanted:
                self._channels.subscribe(partition, PATTERNS_CHANNEL, partial(self._heads_announced, partition))
            else:
                self._channels.unsubscribe(partition, PATTERNS_CHANNEL)

    def want(self, tail: Tail, head: int) -> None:
        """Notes that the log reaches at least event `head`, and starts a repair if the tail is behind."""
        tail.wanted = max(tail.wanted, head)
        if tail.birth:
            if tail.number < tail.wanted:
                self.repair.catch_up(tail)
        elif not tail.followed.ring and (stamp := self.patterns.start(tail.followed.log[1], tail.partition)):
            self.repair.catch_up(tail, stamp)

    def changed(self, partition: Partition, report: Report) -> None:
        """Handles a poll's report that a log has changed."""
        if followed := self._heard_of(report.name):
            tail = followed.tails[partition.index]
            if tail.birth == report.birth:
                followed.note_start(report)
            elif tail.birth and tail.birth < report.birth:
                self.repair.catch_up(tail)
            self.want(tail, report.head)

    def tidy(self) -> None:
        """Drops the logs that patterns no longer need, and queues the pins that have been raised."""
        for followed in [each for each in self._unnamed if self._is_spent(each)]:
            self._remove(followed)
        raised, self._raised = self._raised, {}
        for followed in raised:
            if followed.alive and followed.pin is not None and followed.pin != followed.stored_pin:
                followed.stored_pin, followed.registered = followed.pin, True
                self.pins.store_soon(followed.home, followed.name, followed.pin)

    def _add(self, log: ops.LogId) -> Followed:
        followed = Followed(log, self._partitions, self._rings, self.listener)
        self.logs[followed.name] = followed
        self.map_count += followed.ring is not None
        return followed

    def _leave(self, followed: Followed) -> None:
        if followed.subscribed:
            self._channels.unsubscribe(followed.home, followed.name)
        for tail in followed.tails.values() if followed.registered else ():
            self.pins.leave(tail.partition, followed.name)
        followed.subscribed = followed.registered = False
        followed.stored_pin = None

    def _remove(self, followed: Followed) -> None:
        self._leave(followed)
        del self.logs[followed.name]
        self.map_count -= followed.ring is not None
        self._unnamed.pop(followed, None)
        followed.close()

    def _matched(self, followed: Followed) -> bool:
        return not followed.ring and self.patterns.match(followed.log[1])

    def _is_spent(self, followed: Followed) -> bool:
        """Whether a log that only patterns hear can be dropped: a new tail would start exactly where this one is."""
        tail = followed.tail
        if followed.openers or followed.pin is not None or self.repair.is_busy(tail):
            return False
        return not self._matched(followed) or tail.stamp <= self.patterns.polled[tail.partition.index]

    def _heard_of(self, name: bytes) -> Followed | None:
        """Returns the followed log of this name. A topic that matches a pattern is added if it is new."""
        followed = self.logs.get(name)
        if not followed and self.patterns and name.startswith(b"t:") and self.patterns.match(name[2:]):
            followed = self._add((ops.TOPICS, name[2:]))
            self._unnamed[followed] = None
        return followed

    # Announcements

    def _confirmed(self, news: News) -> None:
        """Announces this node's confirmed writes to the other nodes, and hands them to its own followed logs."""
        by_log: dict[bytes, list[Announced]] = defaultdict(list)
        for_others: dict[bytes, None] = {}
        messages = []
        for partition, era, rows in news:
            for followers, name, birth, *entry in rows:
                by_log[name].append((partition.index, birth, era, Entry(*entry)))
                if followers > (name in self.logs and self.logs[name].by_name):
                    for_others[name] = None
            if partition.pattern_nodes > bool(self.patterns):
                heads = {row[1]: row[3] + row[4] for row in rows if row[1].startswith(b"t:")}
                messages += [(partition, PATTERNS_CHANNEL, _encode(heads))] if heads else []
        for name in for_others:
            home = self._partitions[partition_of(name.partition(b":")[2])]
            messages.append((home, name, _encode(_within(by_log[name], ANNOUNCED_BYTES))))
        self._channels.publish(messages)
        for name, announced in by_log.items():
            if followed := self._heard_of(name):
                self._hear(followed, announced)

    def _announced(self, followed: Followed, message: bytes) -> None:
        self._hear(followed, _decode_announcement(message))

    def _heads_announced(self, partition: Partition, message: bytes) -> None:
        for name, head in _decode_heads(message).items():
            if (followed := self._heard_of(name)) and not followed.by_name:
                self.want(followed.tail, head)

    def _hear(self, followed: Followed, announced: list[Announced]) -> None:
        now = self._dispatcher.now()
        for index, birth, era, entry in announced:
            tail = followed.tails[index]
            if era == tail.partition.era:
                tail.partition.confirmed = max(tail.partition.confirmed, entry.stamp)
            if entry.after == tail.number and entry.body and birth == tail.birth and era == tail.era:
                followed.take(tail, entry, now)
            elif birth >= tail.birth:
                self.want(tail, entry.after + entry.count)
        followed.flush()
        self._rings.enforce_cap()


def _within(announced: list[Announced], room: int) -> list[Announced]:
    """Strips the bodies of the entries that come after the first `room` bytes."""
    kept = []
    for index, birth, era, entry in announced:
        room -= len(entry.body or b"")
        kept.append((index, birth, era, entry if room >= 0 else msgspec.structs.replace(entry, body=None)))
    return kept
