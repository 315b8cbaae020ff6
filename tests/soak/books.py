"""What one receiver was given, checked event by event against what was written."""

from seawall import Deleted, Loss, Message, Put, Reset, Synced
from tests.soak.writers import key_of, number_of, value_of


class TopicBook:
    """`last` is the number of the last message accounted for. With no `since`, the first event says where it starts."""

    def __init__(self, publisher, policy, since=None):
        self.writer, self._policy = publisher, policy
        self.start = self.last = since and number_of(since)
        self.delivered = self.conflated = self.lost = 0
        self._latest_start = publisher.sent
        self._owed = set()  # keys with a message that was conflated, and none since

    def __repr__(self):
        return f"<from {self.start} to {self.last} of {self.writer.sent}: {self.counts}>"

    @property
    def counts(self):
        return self.delivered, self.conflated, self.lost

    @property
    def begun(self):
        return self.last is not None

    @property
    def complete(self):
        return self.writer.idle and self.last == self.writer.acknowledged

    def enter(self, event):
        if isinstance(event, Loss):
            assert event.count, f"{event} has no count"
            self._advance(number_of(event.position), event.count)
            self.lost += event.count
            self._owed.clear()
        else:
            assert isinstance(event, Message), event
            number = event.value["n"]
            assert event.value == value_of(number), f"message {number} is damaged"
            if event.position:
                assert (number_of(event.position), event.key) == (number, key_of(number)), event
            self._advance(number, 1)
            self.delivered += 1
            self._owed.discard(key_of(number))
        assert self.last < self.writer.sent or not self._owed, f"it lacks the newest of {self._owed}: {self}"

    def _advance(self, to, count):
        if not self.begun:
            self.start = self.last = to - count
            assert self.start <= self._latest_start, f"it missed those after {self._latest_start}: {self}"
        skipped = to - count - self.last
        assert to <= self.writer.sent, f"{to} was never published: {self}"
        assert skipped >= 0, f"{count} up to {to} came again or out of order: {self}"
        assert not skipped or self._policy == "conflate", f"{skipped} were skipped in silence: {self}"
        self._owed.update(map(key_of, range(self.last + 1, self.last + 1 + skipped)))
        self.conflated += skipped
        self.last = to


class MapBook:
    counts = None  # a snapshot stands for any number of changes

    def __init__(self, writer):
        self.writer = writer
        self.begun = self._synced = False
        self._copy, self._newest = {}, {}

    def __repr__(self):
        wrong = {key for key in self._copy | self.writer.entries if self._copy.get(key) != self.writer.entries.get(key)}
        return f"<synced: {self._synced}, differing in {wrong}>"

    @property
    def complete(self):
        return self.writer.idle and self._synced and self._copy == self.writer.entries

    def enter(self, event):
        match event:
            case Reset():
                self._copy, self._synced = {}, False
            case Synced():
                self.begun = self._synced = True
            case Deleted(key):
                self._copy.pop(key, None)
            case Put(key, {"n": number} as value):
                assert value == value_of(number) and key in (key_of(number), f"brief{number}"), event
                if key == key_of(number):
                    assert number >= self._newest.get(key, 0), f"{key} went back from {self._newest[key]} to {number}"
                    self._newest[key] = number
                self._copy[key] = value
            case _:
                raise AssertionError(f"a watcher got {event}")
