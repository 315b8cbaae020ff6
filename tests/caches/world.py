"""Near caches, nodes and one replicated partition, under a seeded clock and network.

What decides whether a value may be served is the product's: `NearCache`, `ChangedKeys`, `LeastVersion` and `Hearing`.
"""

import heapq
import math
import random
from collections import Counter
from itertools import count

from seawall.base.records import Record
from seawall.client.near_cache.cache import Entry, NearCache
from seawall.engine.valkey.freshness import Hearing, LeastVersion
from seawall.node.caching.changed_keys import ChangedKeys

KEYS = "abcdef"
MAX_STALE = 1.0


class World:
    def __init__(self, seed):
        self.rng, self.now, self.counts = random.Random(seed), 1.0, Counter()
        self._events, self._order = [], count()
        self.shard = Shard(self)
        self.nodes = [Node(self) for _ in range(2)]
        self.clients = [Client(self, replicas=bool(n)) for n in range(3)]

    def after(self, delay, action, *arguments):
        heapq.heappush(self._events, (self.now + delay, next(self._order), action, arguments))

    def send(self, action, *arguments, loss=0.0):
        """Mostly quick, sometimes very late, and in any order."""
        if self.rng.random() < loss:
            self.counts["lost"] += 1
        else:
            self.after(self.rng.expovariate(2 if self.rng.random() < 0.06 else 200), action, *arguments)

    def repeat(self, mean, action):
        action()
        self.after(self.rng.expovariate(1 / mean), self.repeat, mean, action)

    def run(self, seconds):
        while self.now < seconds:
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
        return self.counts


class Shard:
    """A write is a key and a version, and its value is its place in the log. A copy has a start of that log."""

    def __init__(self, world):
        self._world, self.log, self.acknowledged_at = world, [], []
        self.replicas, self._frozen_until = [0, 0], [0, 0]
        self._era, self._stamps, self._waiting = 1, count(1), {}
        world.after(0, world.repeat, 0.005, self._replicate)
        world.after(1, world.repeat, 0.3, lambda: self.freeze(world.rng.randrange(2), world.rng.expovariate(4)))
        world.after(1, world.repeat, 5, self._fail_over)

    @property
    def confirmed(self):
        return len(self.acknowledged_at)

    def write(self, key, done):
        self.log.append((key, (self._era, next(self._stamps))))
        self._waiting[len(self.log)] = done

    def version(self, length):
        return self.log[length - 1][1] if length else (0, 0)

    def read(self, key, length):
        return next((place for place in range(length, 0, -1) if self.log[place - 1][0] == key), 0)

    def newest(self, key, before):
        length = self.confirmed
        while length and self.acknowledged_at[length - 1] >= before:
            length -= 1
        return self.read(key, length)

    def freeze(self, replica, seconds):
        self._frozen_until[replica] = max(self._frozen_until[replica], self._world.now + seconds)

    def _replicate(self):
        world, which = self._world, self._world.rng.randrange(2)
        if world.now >= self._frozen_until[which]:
            self.replicas[which] = len(self.log)
        while self.confirmed < max(self.replicas):
            self.acknowledged_at.append(world.now)
            self._waiting.pop(self.confirmed)(self.confirmed)
            for node in world.nodes:
                world.send(node.announced, self.confirmed, loss=0.3)

    def _fail_over(self):
        self._world.counts["failovers"] += 1
        self._world.counts["undone"] += len(self._waiting)
        del self.log[self.confirmed :]
        self._era, self._waiting, self.replicas = self._era + 1, {}, [min(self.replicas), 0]


class Node:
    def __init__(self, world):
        self._world, self._shard = world, world.shard
        self.least_version, self._hearing, self.keys = LeastVersion(), Hearing(), ChangedKeys(0)
        self._cut_off_until = 0
        world.after(0, world.repeat, 0.15, self._poll)
        world.after(1, world.repeat, 6, self._trouble)

    def announced(self, number):
        if number == self.keys.head + 1 and self._world.now >= self._cut_off_until:
            key, version = self._shard.log[number - 1]
            self.least_version.saw(version)
            self.keys.add(Record(number - 1, 0, 0, [0], [key.encode()], [b""]))

    def changes(self, epoch, number, reply):
        began = self._world.now

        def answer():
            reply(self.keys.since(epoch, number), self._hearing.until() - began)

        self._world.after(self._world.rng.uniform(0, MAX_STALE / 4), answer)

    def write(self, key, reply):
        def confirmed(place):
            self.least_version.checked(self._shard.version(place), asked_at)
            reply(place)

        asked_at = self._world.now
        self._shard.write(key, lambda place: self._world.send(confirmed, place))

    def fetch(self, key, stale, reply):
        world, shard, tag, least_version = (
            self._world,
            self._shard,
            (self.keys.epoch, self.keys.head),
            self.least_version.version,
        )

        def on_primary():
            if world.now < self._cut_off_until:
                world.after(self._cut_off_until - world.now, on_primary)
            else:
                world.send(from_primary, shard.confirmed)

        def from_primary(length):
            self.least_version.checked(shard.version(length), asked_at)
            world.send(reply, *tag, shard.read(key, length))

        def on_replica():
            length = shard.replicas[world.now >= self._cut_off_until and world.rng.randrange(2)]
            world.counts["replica reads" if shard.version(length) >= least_version else "replicas passed over"] += 1
            if shard.version(length) < least_version:
                world.send(on_primary)
            else:
                self.least_version.saw(shard.version(length))
                world.send(reply, *tag, shard.read(key, length))

        asked_at = world.now
        world.send(on_replica if stale and self.least_version.covers(world.now - stale) else on_primary)

    def _poll(self):
        def on_primary():
            world.send(answered, self._shard.confirmed, self._shard.version(len(self._shard.log)))

        def answered(head, version):
            self.least_version.checked(version, asked_at)
            self._hearing.polled(asked_at, lambda: self.keys.head >= head)
            world.send(self._repair, head)

        world, asked_at = self._world, self._world.now
        if world.now >= self._cut_off_until:
            world.send(on_primary, loss=0.1)

    def _repair(self, head):
        for number in range(self.keys.head + 1, head + 1):
            self.announced(number)

    def _trouble(self):
        match self._world.rng.randrange(3):
            case 0:  # it and one replica lose the rest
                self._shard.freeze(0, seconds := self._world.rng.uniform(0, 3))
                self._cut_off_until = self._world.now + seconds
            case 1:
                self.keys.shrink(0)
            case 2:
                self.keys = ChangedKeys(self._shard.confirmed)
                self.least_version.saw(self._shard.version(self._shard.confirmed))


class Client:
    def __init__(self, world, replicas):
        self._world, self._lag = world, MAX_STALE / 2 * replicas
        self._cache, self._written, self._connection = NearCache(4, MAX_STALE), Counter(), 0
        world.after(0, self._connect)
        world.after(0, world.repeat, 0.03, self._get)
        world.after(0, world.repeat, world.rng.choice([0.2, 1, 5]), self._set)

    def _connect(self):
        self._cache.suspend()
        self._node, self._opened_at = self._world.rng.choice(self._world.nodes), self._world.now
        self._connection += 1
        self._ask()

    def _ask(self):
        """A reply that is lost leaves the link silent for three times `max_stale`."""

        def answered(changed, seconds):
            if connection == self._connection:
                changes = changed.keys and [(key.decode(), number) for key, number in changed.keys]
                cache.heard(changed.epoch, changed.head, changes, asked_at + seconds)
                self._ask()

        def reply(*answer):
            if world.rng.random() < 0.02:
                world.counts["silent links"] += 1
                world.after(3 * MAX_STALE, self._connect)
            else:
                world.send(answered, *answer)

        world, cache, asked_at, connection = self._world, self._cache, self._world.now, self._connection
        world.send(self._node.changes, cache.epoch, cache.version, reply)

    def _set(self):
        def acknowledged(place):
            self._cache.wrote(key)
            self._written[key] = max(self._written[key], place)

        key, connection = self._world.rng.choice(KEYS), self._connection
        self._cache.wrote(key)
        self._node.write(key, lambda place: connection == self._connection and acknowledged(place))

    def _get(self):
        world, cache, key = self._world, self._cache, self._world.rng.choice(KEYS)
        least = max(self._written[key], world.shard.newest(key, world.now - MAX_STALE))

        def check(value):
            assert value >= least, f"at {world.now:.3f}, {key} was write {value}, and not {least} or later"

        def filled(epoch, version, value):
            cache.end_fill(key, fill, epoch, Entry(lambda: value, 0, version, math.inf))
            for caller in fill.answer:
                caller(value)

        if entry := cache.hit(key, world.now):
            world.counts["hits"] += 1
            world.counts["hits that were behind"] += entry.make() < world.shard.newest(key, world.now)
            check(entry.make())
        elif fill := cache.joinable(key, world.now - MAX_STALE / 2):
            fill.answer.append(check)
        else:
            fill = cache.begin_fill(key, world.now)
            fill.answer = [check]
            self._node.fetch(key, min(self._lag, world.now - self._opened_at), filled)
