"""A simulated connection: a socket buffer that fills, and credit that takes time to come back."""

from collections import deque

import hiredis

from seawall.feeds.faults import FAILED
from seawall.feeds.link import Link


class Wire:
    def __init__(self, world, ordered):
        self.world = world
        self.link = Link(world.hub, self, ordered)
        self.capacity = world.rng.choice([200, 5_000, 200_000, 10**9])
        self.unread = bytearray()
        self.upstream = deque()
        self.reader = hiredis.Reader()
        self.tap = hiredis.Reader()
        self.apps = {}
        self.open = True
        self.cut_off_for = None

    def send(self, frames):
        self.world.time += self.world.write_us
        for frame in frames:
            self._write(frame)
        return not self.link.blocked_since

    def direct(self):
        return self._send_what_fits

    def _send_what_fits(self, frame):
        self.world.time += self.world.write_us
        self.world.seen["broadcast"] += 1
        if (room := self.capacity - len(self.unread)) <= 0:
            raise BlockingIOError
        self._write(frame[:room])
        return min(room, len(frame))

    def cut_off(self, reason):
        self.cut_off_for = reason
        if reason == FAILED:
            self.world.faults.append(AssertionError(reason))

    def _write(self, frame):
        try:
            self._check_and_buffer(frame)
        except Exception as fault:
            self.world.faults.append(fault)  # the feeds catch it, and would carry on
            raise

    def _check_and_buffer(self, frame):
        assert not (self.link.blocked_since and len(frame) > 300 and self._was_blocked), "events for a full socket"
        self.unread += frame
        self.tap.feed(frame)
        for parsed in iter(self.tap.gets, False):
            if app := self.apps.get(parsed[1]):
                app.referee.written(parsed)
        if len(self.unread) > self.capacity:
            self.link.block()

    @property
    def _was_blocked(self):
        """Whether the socket was full before this step, in which a few notices may already have been written."""
        return self.link.blocked_since < self.world.time - 5 * self.world.write_us

    def carry(self, size):
        """Moves up to `size` bytes to the client, and all its credit to the node."""
        self.reader.feed(bytes(self.unread[:size]))
        del self.unread[:size]
        for frame in iter(self.reader.gets, False):
            app = self.apps.get(frame[1])
            if app:
                app.receive(frame)
        if len(self.unread) <= self.capacity:
            self.link.unblock()
        while self.upstream:
            app, signal = self.upstream.popleft()
            if app.receiver.state != "gone":
                signal()

    def drop(self):
        self.open = False
        for app in self.apps.values():
            app.receiver.close("dropped")
        self.link.close()
