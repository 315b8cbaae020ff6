"""Runs both ends' production code, seals included, under a seeded clock and a bad network."""

import random
from bisect import bisect_left
from collections import Counter
from heapq import heappop, heappush
from itertools import count

import hiredis

from seawall.base.names import TOPICS
from seawall.base.records import Record, weights
from seawall.client.codec import codec_for
from seawall.client.feeds.inbox import Inbox
from seawall.client.udp.backlog import Backlog
from seawall.client.udp.tuner import Tuner
from seawall.errors import TooSlow
from seawall.events import Loss
from seawall.feeds.batch import Cursor
from seawall.feeds.hub import TICK_S, Hub
from seawall.feeds.link import Link
from seawall.feeds.options import EffectiveOptions
from seawall.node.subscriptions.following import Followed
from seawall.node.subscriptions.rules import RequestedOptions
from seawall.node.subscriptions.subscription import Caller, Start
from seawall.server.udp.channel import Channel, Shared
from seawall.server.udp.member import Member
from seawall.server.udp.pump import Packer
from seawall.wire.resp.framing import NativeFraming
from seawall.wire.udp import packets
from seawall.wire.udp.limits import Limits
from seawall.wire.udp.seal import SEAL_SIZE, Seal

PACKET_SIZE = 500


class Timer:
    def __init__(self, call):
        self.call = call

    def cancel(self):
        self.call = None


class Weather:
    """What one receiver's network does, in each direction."""

    def __init__(self, loss=0.0, bursts=0.0, jitter=0.0, copies=0.0, mischief=0.0):
        self.loss, self.bursts, self.jitter, self.copies, self.mischief = loss, bursts, jitter, copies, mischief
        self._out_until = 0.0

    def carry(self, world, datagram, deliver):
        rng = world.rng
        assert len(datagram) <= PACKET_SIZE + SEAL_SIZE
        if self.bursts and rng.random() < self.bursts:
            self._out_until = world.now + rng.uniform(0.005, 0.15)
        if self.mischief and rng.random() < self.mischief:
            at = rng.randrange(len(datagram))
            flipped = datagram[:at] + bytes([datagram[at] ^ 1 << rng.randrange(8)]) + datagram[at + 1 :]
            world.call_later(0.0001, lambda: deliver(rng.choice([flipped, datagram[:at], datagram + b"x"])))
            world.call_later(rng.uniform(0, 2), lambda: deliver(datagram))  # a replay
        if world.now >= self._out_until and rng.random() >= self.loss:
            for _ in range(2 if rng.random() < self.copies else 1):
                world.call_later(0.0002 + self.jitter * rng.random(), lambda: deliver(datagram))


class Path:
    def __init__(self, world, apps, seal):
        self.world, self.apps, self.seal = world, apps, seal
        self.sent = []  # when, and how many bytes

    def send(self, packet):
        datagram = self.seal.close(packet)
        self.sent.append((self.world.now, len(datagram)))
        for app in self.apps:
            app.weather.carry(self.world, datagram, app.heard)
        return True


class App:
    """A receiver, both ends of its connection, and a check of all that it is handed."""

    def __init__(self, world, weather, multicast, policy="drop", max_lag=10**6, speed=None, behind=0):
        self.world, self.weather, self.speed, self.policy = world, weather, speed, policy
        self.start = self.number = max(0, world.head - behind)
        self.delivered = self.lost = 0
        self.newest, self.reasons, self.pushes = {}, Counter(), []
        self.ended, self.push_delay = None, world.rng.choice([0.001, 0.7])
        self._timer_at, self._reader = float("inf"), hiredis.Reader()

        framing, options = NativeFraming(1), EffectiveOptions(policy=policy, max_lag=max_lag)
        cursor = Cursor(self.start, world.offsets[self.start], world.stamp())
        self.member = Member(
            Start(world.feed, options, cursor),
            Caller(Link(world.hub, self, False), ""),
            RequestedOptions(),
            framing,
            framing,
            None,
        )
        self.own = Path(world, [self], Seal.new())
        self.channel = world.group_for(self) if multicast else Channel(self.member, self.own, False, world.shared)
        seq = self.channel.join(self.member, self.own)

        self.tuner = Tuner(Seal(self.own.seal.id, self.own.seal.key), self._say, world.rng)
        for seal in self.channel.keys:
            self.tuner.add_key(seal.id, seal.key, world.now)
        self.inbox = Inbox(codec_for(bytes), False, self._grant, None)
        self.backlog = Backlog(
            policy, max_lag, world.head, self.start, lambda frame: self.inbox.receive(frame, world.now)
        )
        reply = {b"epoch": world.epoch, b"after": self.start, b"head": world.head, b"afresh": 0}
        self.inbox.opened(reply | {b"max_lag": max_lag, b"max_age": 0}, world.now)
        self.tuner.add_epoch(world.epoch, world.now)
        self.tuner.start(seq, world.limits.repair_age, self.backlog, world.now)

    def heard(self, datagram):
        if not self.ended:
            self.tuner.heard(datagram, self.world.now)
            self._attend()

    def work(self):
        """Takes a tenth of a second's worth, and reports."""
        for _ in count() if self.speed is None else range(self.speed):
            if not self.inbox.ready and not self.inbox.refill(self.world.now):
                break
            self._check(self.inbox.ready.pop())
        self.inbox.report(self.world.now)
        if not self.ended:
            self.member.tally(*self.backlog.tally)

    def leave(self, why="it left"):
        self.ended = why
        self.member.close("")
        self.channel.leave(self.member)
        if self in self.world.group.apps:
            self.world.group.apps.remove(self)

    def check_end(self):
        inbox, member, offered = self.inbox, self.member, self.world.head - self.start
        assert (inbox.delivered, inbox.lost) == (self.delivered, self.lost)
        assert self.number == self.world.head and self.delivered + inbox.conflated + self.lost == offered
        assert (member.offered, member.delivered, member.lag_events) == (offered, self.delivered, 0)
        assert (member.conflated, member.lost) == (inbox.conflated, self.lost)
        assert self.policy == "conflate" or not inbox.conflated
        if not self.lost:
            assert self.newest == {key.decode(): value for _, key, value in self.world.events[self.start :]}

    def _check(self, event):
        epoch, number = map(int, event.position.split("-"))
        assert epoch >= bisect_left(self.world.failovers, number)  # or it would be no position to resume from
        size = event.count if isinstance(event, Loss) else 1
        assert size > 0 and (
            number - self.number == size or (self.policy == "conflate" and number - self.number > size)
        )
        self.number = number
        if isinstance(event, Loss):
            self.lost += event.count
            self.reasons[event.reason] += event.count
        else:
            assert (event.key.encode(), event.value) == self.world.events[number - 1][1:]
            self.delivered += 1
            self.newest[event.key] = event.value

    def _attend(self):
        now = self.world.now
        try:
            self.tuner.attend(now)
        except TooSlow:
            return self.leave("too slow")
        if (due := self.tuner.due) < self._timer_at:
            self._timer_at = due
            self.world.call_later(max(0.001, due - now), self._ring)

    def _ring(self):
        if not self.ended and self.world.now >= self._timer_at:
            self._timer_at = float("inf")
            self._attend()

    def _pushed(self, kind, _, *words):
        if kind == b"epoch":
            self.inbox.use_epoch(*words)
        if not self.ended:
            (self.tuner.add_epoch if kind == b"epoch" else self.tuner.add_key)(*words, self.world.now)
            self._attend()

    def _grant(self, *credit):
        self.backlog.grant(*credit, self.world.now)

    def _say(self, datagram):
        self.weather.carry(self.world, datagram, self._node_heard)

    def _node_heard(self, datagram):
        if not self.ended and (packet := self.own.seal.open(datagram)) and self.own.seal.fresh:
            self.channel.asked(self.member, packets.parse(packet).ranges)

    def send(self, frames):
        self._reader.feed(b"".join(frames))
        for push in iter(self._reader.gets, False):
            self.pushes.append(push)
            if push[0] in (b"key", b"epoch"):
                self.world.call_later(self.push_delay, lambda push=push: self._pushed(*push))
            elif push[0] == b"muted":
                self.tuner.mute(push[2] / 1000, self.world.now)
        return True

    def direct(self):
        return None


class World:
    def __init__(self, seed, rate=10**7, repair_rate=10**8, repair_age=1.0, memory=10**8):
        self.rng, self.now = random.Random(seed), 100.0
        self.events, self.offsets, self.apps = [], [0], []
        self.failovers = []  # the head at each
        self._due, self._order = [], count()
        self.counts = Counter()
        self.limits = Limits(rate, repair_rate, repair_age, memory, self.counts)
        self.shared = Shared(self.limits, Packer(PACKET_SIZE), self)
        self.hub = Hub(10**7, self.stamp, lambda call: self.call_later(0.00005, call), self)
        self.feed = Followed(self.hub, self, (TOPICS, b"t"), self.epoch, Cursor(0, 0, self.stamp()))
        self.group, self._channel = Path(self, [], Seal.new()), None
        self._every(TICK_S, self.hub.tick)
        self._every(0.1, self._work)

    @property
    def head(self):
        return len(self.events)

    @property
    def epoch(self):
        return b"%d" % len(self.failovers)

    def fail_over(self):
        self.failovers.append(self.head)
        self.feed.epoch = self.epoch
        for app in self.apps:
            if not app.ended:
                app.member.link.say(app.member.notices.epoch(self.epoch))

    def add(self, *arguments, **options):
        self.apps.append(App(self, *arguments, **options))
        return self.apps[-1]

    def group_for(self, app):
        if not self.group.apps:
            self._channel = Channel(app.member, self.group, True, self.shared)
        self.group.apps.append(app)
        return self._channel

    def publish(self, sizes, keys=7):
        after = self.head
        for size in sizes:
            self.events.append((self.stamp(), b"k%d" % self.rng.randrange(keys), self.rng.randbytes(size)))
            self.offsets.append(self.offsets[-1] + weights(*([column] for column in self.events[-1][1:]))[0])
        self.feed.append(self._record(after, self.head))

    def run(self, seconds):
        end = self.now + seconds
        while self._due[0][0] <= end:
            self.now, _, timer = heappop(self._due)
            if timer.call:
                timer.call()
        self.now = end

    def finish(self):
        """The weather clears and all read on. They must end with exact accounts, and the node holding nothing."""
        staying = [app for app in self.apps if not app.ended]
        for app in staying:
            app.weather, app.speed = Weather(), None
        for _ in range(200):
            self.run(0.3)
            if all(app.number == self.head or app.ended for app in staying):
                break
        for app in staying:
            if not app.ended:
                app.check_end()
                app.leave()
        assert (self.limits.kept, self.limits.queued, self.limits.streams) == (0, 0, 0) and not self.feed.receivers

    def _work(self):
        for app in self.apps:
            app.work()
        assert self.limits.kept <= 2 * self.limits.memory + 1000 * self.limits.streams

    def _every(self, seconds, call):
        self.call_later(seconds, lambda: (call(), self._every(seconds, call)))

    def _record(self, start, stop):
        columns = map(list, zip(*self.events[start:stop], strict=True))
        return Record(start, self.offsets[start], self.offsets[stop] - self.offsets[start], *columns)

    # As the clock, the feed's source, and the hub's observer

    def time(self):
        return self.now

    def stamp(self):
        return int(self.now * 1e6)

    def call_later(self, delay, call):
        heappush(self._due, (self.now + delay, next(self._order), timer := Timer(call)))
        return timer

    def read(self, log, after, size, done):
        done(self._record(after, min(self.head, after + 50)))

    def pin(self, log, after): ...

    def state_changed(self, receiver, previous): ...

    def room_freed(self, feed): ...
