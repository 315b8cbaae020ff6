"""Holds one receiver to its policy, from the log, the clock and its frames as the node writes them.

Of the receiver itself it reads only the cursor, never a figure or a state.
"""

NEVER_SLOW_WITHIN = 250_000


class Referee:
    def __init__(self, app, afresh=False):
        self.app, self.world, self.log, self.options = app, app.world, app.log, app.options
        self.sent = app.receiver.cursor.number
        self.backlog = self.log.head - self.sent
        self.in_snapshot = self.owed_reset = afresh
        self.untaken = []  # each item's event number, or 0
        self.taken = 0
        self.has_credit = not app.receiver.window
        self.was_behind = 0 < self.options.max_lag < self.backlog
        self.clear_at = self.world.time
        self.asked_at = self.log.head  # no snapshot may show the map as it was before this

    @property
    def unsent(self):
        return self.log.head - self.app.receiver.cursor.number

    @property
    def lag(self):
        return self.unsent + len(self.untaken) - self.untaken.count(0)

    def age(self, number):
        return self.world.time - self.log.events[number - 1][0]

    def too_old(self, number):
        return bool(self.options.max_age) and self.age(number) >= self.options.max_age * 1e6

    def may_lose(self, number):
        too_far = self.options.policy == "drop" and self.log.head - number >= self.options.max_lag
        return too_far or self.too_old(number) or number <= self.log.start

    def may_conflate(self):
        return self.options.policy == "conflate" and (self.was_behind or self.sent < self.log.start)

    def granted(self, taken):
        del self.untaken[: taken - self.taken]
        self.taken, self.has_credit = taken, True

    def written(self, frame):
        kind = frame[0]
        if kind == b"message":
            number = int(frame[2].split()[0])
            if number > self.sent + 1 and not self.may_conflate():
                assert self.may_lose(number - 1), "skipped without cause"
                self.sent = number - 1
            self._events([number])
        elif kind == b"events":
            numbers = range(frame[3], frame[3] + len(frame[4]) // 3) if isinstance(frame[3], int) else frame[3]
            self._events(numbers)
            self.untaken += numbers
        elif kind == b"entries":
            self.untaken += [0] * (len(frame[2]) // 2)
            self.log.entries_sent += len(frame[2]) // 2
        elif kind == b"end":
            assert self.options.policy == "disconnect" and self.lag > self.options.max_lag, "cut off without cause"
        elif kind != b"state":
            self._notice(frame)
            self.untaken.append(0)

    def _events(self, numbers):
        if self.options.max_age and not self.in_snapshot:
            assert self.age(numbers[0]) <= self.options.max_age * 1e6, "sent past max_age"
        assert numbers[-1] - self.sent == len(numbers) or self.may_conflate(), "conflated, and never behind"
        self.sent = numbers[-1]

    def _notice(self, frame):
        if frame[0] == b"synced":
            self.in_snapshot = False
            return
        self.was_behind |= not self.owed_reset or self.app.paused
        if frame[0] == b"loss":
            assert self.may_lose(frame[3]), "a loss without cause"
            self.sent = frame[3]
        else:
            assert self.owed_reset or self.may_lose(self.sent + 1), "a reset without cause"
            assert frame[2] >= max(self.asked_at, self.sent), "a snapshot was cut in the past"
            self.sent, self.in_snapshot, self.owed_reset = frame[2], True, False

    def observe(self):
        """Called as time passes."""
        assert self.log.pinned <= self.app.receiver.cursor.number, "its place in the log is not pinned"
        if self.options.policy != "conflate" or self.was_behind:
            return
        oldest = next(filter(None, self.untaken), self.sent + 1)
        self.was_behind = (
            self.app.paused
            or self.sent < self.log.start
            or self.world.time - self.clear_at > NEVER_SLOW_WITHIN
            or (oldest <= self.log.head and self.age(oldest) > NEVER_SLOW_WITHIN)
        )

    def note_if_clear(self):
        if self.has_credit and not (self.untaken or self.unsent or self.app.wire.unread):
            self.clear_at = self.world.time

    def check_published(self):
        gathered = self.app.receiver.cursor.number - self.sent  # passed to its link, and not yet written
        self.was_behind |= 0 < self.options.max_lag < self.lag + gathered
        assert self.options.policy != "block" or self.lag <= self.options.max_lag, "block let publishers past max_lag"

    def check_ticked(self, stalled):
        """The node has sent all that it could, and has then ticked. `stalled` is whether that was long ago."""
        if not self.unsent or (self.in_snapshot and not stalled):
            return
        if self.options.policy == "drop":
            assert self.unsent <= self.options.max_lag, "drop kept more than max_lag"
        elif self.options.policy == "disconnect":
            assert self.lag <= self.options.max_lag + self.backlog, "disconnect did not fire"
