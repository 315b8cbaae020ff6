"""Simulated applications. Each checks every event that it is handed against the log, and counts for itself."""

from itertools import count

from seawall.client.codec import Codec
from seawall.client.feeds.inbox import AGE_CHECKED_EVERY_S, Inbox
from seawall.events import Deleted, Loss, Message, Put, Reset, Synced
from seawall.feeds.batch import Cursor
from seawall.feeds.options import EffectiveOptions
from seawall.feeds.policies import POLICIES
from seawall.feeds.receiver import Receiver
from seawall.feeds.window import Window
from seawall.wire.resp.framing import NativeFraming, RedisFraming
from tests.feeds.simulation.referee import Referee

_ids = count(1)


def random_options(rng, policies):
    policy = rng.choice(policies)
    max_lag = rng.choice([1, 7, 100, POLICIES[policy].default_max_lag])
    if not POLICIES[policy].default_max_lag:
        max_lag = rng.choice([0, 0, 2, 7])
    return EffectiveOptions(policy=policy, max_lag=max_lag, max_age=rng.choice([0, 0, 0, 0, 0.3, 2]))


def number_of(position):
    return int(position.rpartition("-")[2])


class NativeApp:
    """The client's real inbox, read by an application that may be slow."""

    def __init__(self, world, log):
        self.world, self.log = world, log
        self.options = random_options(world.rng, [*POLICIES, *["conflate"] * 2 * log.is_map])
        self.inbox = Inbox(Codec(bytes), log.is_map, self._send_credit, self._resync)
        self.wire = self.receiver = None
        self.paused = self.ended = False
        self.start = self.last = log.head
        self.delivered = self.lost = self.skipped = 0
        self.unsuperseded = {}  # keys that were passed over, and not since seen with a newer event
        self.state, self.versions, self.synced = {}, {}, False
        self.newest = {}  # the versions seen in any snapshot or change, however many resets ago
        self.transit = {}  # each event's time on the wire, which the client cannot see

    def connect(self, wire):
        log, self.wire, id = self.log, wire, next(_ids)
        since = self.inbox.resume_after
        number = number_of(since) if since else log.head
        afresh = log.is_map and not (since and since.startswith(f"{log.epoch}-") and number >= log.start)
        number = log.head if afresh else number
        framing = NativeFraming(id)
        cursor = Cursor(number, log.offsets[number], log.events[number][0] if number < log.head else self.world.time)
        self.receiver = Receiver(log.feed, wire.link, self.options, cursor, framing, framing, Window(0))
        self.referee = Referee(self, afresh)
        if afresh:
            self.receiver.start_afresh("elsewhere" if since else "")
        if self.paused:
            self.receiver.pause()
        wire.apps[id], self.ended = self, False
        self.in_line_since = self.world.time
        self.undisturbed = self.inbox.taken == self.inbox.buffered == 0
        reply = {b"epoch": b"%d" % log.epoch, b"after": number, b"head": log.head, b"afresh": afresh}
        limits = {b"max_lag": self.options.max_lag, b"max_age": self.options.max_age * 1000}
        self.inbox.opened(reply | limits, self.world.seconds)

    def _send_credit(self, *credit):
        def arrive():
            self.referee.granted(credit[0])
            self.receiver.grant(*credit)

        self.wire.upstream.append((self, arrive))

    def _resync(self):
        def arrive():
            self.referee.owed_reset = self.referee.was_behind = True
            self.receiver.resync()

        assert self.referee.too_old(self.last + 1), "a resync without cause"
        self.wire.upstream.append((self, arrive))

    def _check_age(self, number):
        if self.options.max_age:
            age = self.referee.age(number) - self.transit[number]
            assert age <= (self.options.max_age + AGE_CHECKED_EVERY_S) * 1e6 + 1, "handed over past max_age"

    def receive(self, frame):
        if frame[0] == b"end":
            assert self.options.policy == "disconnect", frame
            self.ended = True
        elif frame[0] != b"state":
            self.inbox.receive(frame, self.world.seconds)
        if frame[0] == b"events" and self.options.max_age:
            numbers = range(frame[3], frame[3] + len(frame[4]) // 3) if isinstance(frame[3], int) else frame[3]
            self.transit |= dict.fromkeys(numbers, self.world.time - frame[2])

    def toggle_pause(self):
        self.paused, self.referee.was_behind = not self.paused, True
        (self.receiver.pause if self.paused else self.receiver.resume)()

    def work(self, limit):
        inbox = self.inbox
        if self.world.seconds > inbox.expires:
            inbox.put_back()
        while limit and (inbox.ready or inbox.refill(self.world.seconds)):
            (self._watched if self.log.is_map else self._subscribed)(inbox.ready.pop())
            limit -= 1
        inbox.report(self.world.seconds)

    def _subscribed(self, event):
        number = number_of(event.position)
        assert number > self.last, "a repeat, or out of order"
        if isinstance(event, Loss):
            assert self.referee.may_lose(number), event
            assert 0 < event.count <= number - self.last
            self.lost += event.count
            passed_over = number - self.last - event.count
            self.unsuperseded.clear()
        else:
            assert isinstance(event, Message)
            _, key, value = self.log.events[number - 1]
            assert (event.key and event.key.encode(), event.value) == (key, value)
            self.unsuperseded |= {key: None for _, key, _ in self.log.events[self.last : number - 1]}
            self.unsuperseded.pop(key, None)
            self._check_age(number)
            self.delivered += 1
            passed_over = number - self.last - 1
        assert not passed_over or self.options.policy == "conflate", "a gap in silence"
        self.skipped += passed_over
        self.last = number

    def _watched(self, event):
        if isinstance(event, Reset):
            self.state, self.versions, self.synced, self.last = {}, {}, False, 0
        elif isinstance(event, Synced):
            assert self.state == self.log.state_at(number_of(event.position))
            self.synced, self.last = True, number_of(event.position)
        else:
            key, number = event.key.encode(), number_of(event.position)
            if number:
                assert number > self.last, "a repeat, or out of order"
                assert not self.last or number == self.last + 1 or self.options.policy == "conflate", "a gap in silence"
                assert self.log.events[number - 1][1:] == (key, getattr(event, "value", None))
                self.last = number
                self.delivered += 1
                if self.synced:
                    self._check_age(number)
            else:
                assert key not in self.state and not self.synced
            if isinstance(event, Put):
                version = int(event.value.split()[0])
                assert version > self.versions.get(key, 0), "a key went back in time"
                assert version >= self.newest.get(key, 0), "a key went back in time across a reset"
                self.state[key], self.versions[key], self.newest[key] = event.value, version, version
            else:
                assert isinstance(event, Deleted)
                self.state.pop(key, None)

    def check_account(self):
        """With nothing on the wire, the node's account is the application's."""
        receiver, inbox = self.receiver, self.inbox
        assert inbox.delivered == self.delivered
        if self.undisturbed and receiver.state != "gone":
            assert receiver.delivered == self.delivered
            assert receiver.offered == self.delivered + receiver.conflated + receiver.lost + receiver.lag_events
            assert self.log.is_map or receiver.offered == self.log.head - self.start

    def check_end(self):
        assert self.receiver.lag_events == 0 and self.receiver.state == "live"
        if self.log.is_map:
            assert self.synced and self.state == self.log.state_at(self.log.head)
        else:
            assert (self.inbox.conflated, self.inbox.lost) == (self.skipped, self.lost)
            assert self.log.head - self.start == self.delivered + self.skipped + self.lost
            assert not self.unsuperseded, "conflation did not end right"


class RedisApp:
    """A plain subscriber: it cannot be told of a loss, so it has none unless a rule says so."""

    ended = paused = False

    def __init__(self, world, log):
        self.world, self.log = world, log
        self.options = random_options(world.rng, ["spool", "spool", "spool", "drop", "block", "disconnect", "conflate"])

    def connect(self, wire):
        self.wire, name = wire, b"%d" % self.world.logs.index(self.log)
        self.receiver = Receiver(self.log.feed, wire.link, self.options, self.log.feed.head, RedisFraming(2))
        wire.apps[name], self.referee = self, Referee(self)
        self.last, self.delivered = self.log.head, 0

    def receive(self, frame):
        number = int(frame[2].split()[0])
        stamp, _, value = self.log.events[number - 1]
        may_skip = self.options.max_age or self.options.policy in ("drop", "conflate")
        assert frame[2] == value and (number == self.last + 1 or (may_skip and number > self.last))
        self.last = number
        self.delivered += 1
        if self.world.answers_at_once and not any(app.options.policy == "conflate" for app in self.wire.apps.values()):
            assert stamp >= getattr(self.wire, "stamp", 0), "out of order across channels"
            self.wire.stamp = stamp

    def work(self, limit):
        pass

    def toggle_pause(self):
        pass

    def check_account(self):
        assert self.receiver.delivered == self.delivered

    def check_end(self):
        assert self.receiver.lag_events == 0
        assert self.receiver.offered == self.delivered + self.receiver.conflated + self.receiver.lost
