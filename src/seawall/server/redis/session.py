"""The loop of a Redis connection: decides how each command that arrives is to be run.

All the commands of one read make one batch. A run of GETs, SETs or PUBLISHes becomes one operation, so that little
Python runs for each command.
"""

import asyncio
from itertools import groupby
from operator import itemgetter
from typing import Any, Final, final

from seawall.engine.contract import TIMEOUT_S, Get, Set
from seawall.errors import Overloaded
from seawall.server.gateway import Plan
from seawall.server.redis import transactions
from seawall.server.redis.client import RedisClient
from seawall.server.redis.pipeline import COPIED_BYTES
from seawall.server.redis.spec import Spec, Trait
from seawall.server.redis.subscriber import NAMES_PER_TURN
from seawall.server.redis.table import RUNS, look_up
from seawall.server.resp import replies
from seawall.server.resp.arguments import Refusal
from seawall.server.resp.connection import Connection
from seawall.wire import resp
from seawall.wire.resp.parser import Command

MAX_BATCH_OPS: Final = 4096
"""Once a batch has this many operations, the remaining commands of the read wait for the next batch."""

_name = itemgetter(0)


@final
class RedisSession(RedisClient):
    """Takes the commands that a connection reads, and runs, queues, refuses or puts back each one."""

    __slots__ = ("_paid",)

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._paid = 0  # how many of the commands that were put back are already counted against the rate limits

    def received(self, commands: list[Command]) -> None:
        self.busy = self.connection.holding = True  # until `answer`
        command = commands[0]
        if self.port.rate_limits and not (commands := self._apply_rate_limits(commands)):
            return
        if self.port.stopping:
            self.pending.append(replies.failure(Overloaded("the node is stopping", retry_after=1)) * len(commands))
        elif len(commands) > 1:
            if command[0] != commands[-1][0] or not self._plan_run(commands):
                self._plan_all(commands)
        # Most clients send one command and wait. For a lone GET or SET, making a plan costs more than the work.
        elif self._shortcut and command[0] in (b"GET", b"get") and len(command) == 2:
            self._shortcut.read((Get(self.db, [command[1]]),), self._got)
            return
        elif self._shortcut and command[0] in (b"SET", b"set") and len(command) == 3:
            self._shortcut.write((Set(self.db, [command[1]], [command[2]]),), self._stored, TIMEOUT_S)
            return
        else:
            self._plan(command)

        if not self._task:
            self.batch.submit(self._finish, self._finish_writes, TIMEOUT_S)

    def _apply_rate_limits(self, commands: list[Command]) -> list[Command]:
        """Returns the commands that may run now, and puts back the rest.

        Commands over the rate wait rather than fail, because a refusal in the middle of a pipeline would leave it half
        done.
        """
        if self.port.stopping:
            return commands
        count, wait = self._paid, 0.0
        if not count:
            count, wait = self.gateway.pace(len(commands), self.authenticated)
        if wait:
            self._put_back(commands, count)
            asyncio.get_running_loop().call_later(wait, self._finish, [])
            return []
        self._put_back(commands[count:], 0)
        return commands[:count]

    def _put_back(self, commands: list[Command], paid: int | None = None) -> None:
        """Returns commands to the connection for a later batch. The first `paid`, by default all, have been counted."""
        self._paid = len(commands) if paid is None else paid
        self.connection.put_back(commands)

    def _plan_all(self, commands: list[Command]) -> None:
        """Takes as many of the commands as can go in one batch, and puts back the rest."""
        planned = 0
        for name, group in groupby(commands, _name):
            if self._plan_run(same := list(group)):
                planned += len(same)
                continue
            if name in (b"SUBSCRIBE", b"subscribe") and (run := self._subscribing_as_one(same)):
                topics = [topic for command in run for topic in command[1:]]
                self.subscriber().catch_up()
                self.wait_for(self.subscriber().subscribe(topics), len(run))
                self._put_back(commands[planned + len(run) :])
                return
            for command in same:
                taken = len(self.batch.ops) < MAX_BATCH_OPS and self._plan(command)
                planned += taken
                if not taken or self._task or self.connection.session is not self or not self.connection.open:
                    self._put_back(commands[planned:])
                    return

    def _plan_run(self, commands: list[Command]) -> bool:
        """Takes the commands together if they are all the same command and it has a `Run`. Returns whether it did."""
        run = RUNS.get(commands[0][0])
        if not (run and self._shortcut and set(map(len, commands)) == {run[0]}):
            return False
        names, *columns = zip(*commands)  # noqa: B905  (a keyword makes zip slower)
        if names.count(names[0]) != len(names) or not (plans := run[1](self, *map(list, columns))):
            return False
        for plan in plans:
            self.batch.add(plan)
        self.pending += plans
        return True

    def _subscribing_as_one(self, subscribes: list[Command]) -> list[Command]:
        """Returns the leading SUBSCRIBEs whose channels can be opened in one call to the engine, not one each."""
        if not self.rights.unlimited or self.transaction or self.pending:
            return []
        channels = 0
        for count, command in enumerate(subscribes):
            channels += len(command) - 1
            if len(command) == 1 or channels > NAMES_PER_TURN:
                return subscribes[:count]
        return subscribes

    def _plan(self, command: Command) -> bool:
        """Takes one command. Returns false, having done nothing, if it must wait until earlier ones are answered."""
        transaction = self.transaction
        try:
            spec = look_up(command)
            traits = spec.traits
            if traits is not Trait.NONE and Trait.ALONE in traits and self.pending:
                return False
            if not self._shortcut:
                self._check_mode(spec)
            if transaction and Trait.NOT_QUEUED not in traits:
                transactions.queue(self, transaction, spec, command)
                return True
        except Refusal as refusal:
            self._reject(command, str(refusal))
            return True
        if self._subscriber and not self.pending:
            self._subscriber.catch_up()
        self.run(spec.handler, command)
        if traits is not Trait.NONE:
            self._note_mode()
        return True

    def _reject(self, command: Command, reason: str) -> None:
        """Refuses a command before its handler runs. As in Redis, that fails an open transaction, and EXEC ends it."""
        if command[0].lower() == b"exec":
            self.transaction = None
            self._note_mode()
            reason = f"EXECABORT Transaction discarded because of: {reason.removeprefix('ERR ')}"
        elif self.transaction:
            self.transaction.failed = True
        self.say(resp.error(reason))

    def _check_mode(self, spec: Spec) -> None:
        if not self.authenticated and Trait.BEFORE_AUTH not in spec.traits:
            raise Refusal("NOAUTH Authentication required.")
        if self.only_subscribing and Trait.WHILE_SUBSCRIBED not in spec.traits:
            raise Refusal(
                f"ERR Can't execute '{spec.name}': only (P|S)SUBSCRIBE / (P|S)UNSUBSCRIBE / PING / QUIT / RESET "
                "are allowed in this context"
            )

    def _got(self, results: list[Any]) -> None:
        """Answers a lone GET. An error or a large value takes the general path, under a plan made for the purpose."""
        found = results[0]
        if type(found) is list and len(found[0] or b"") < COPIED_BYTES:
            self._answer_read([self.null if found[0] is None else b"$%d\r\n%b\r\n" % (len(found[0]), found[0])])
        else:
            self.pending.append(Plan([Get(self.db, [])], lambda found: replies.values(found, self.null)))
            self._finish(results)

    def _stored(self, results: list[Any]) -> None:
        """Answers a lone SET."""
        if type(results[0]) is int:
            self.busy = False
            self.connection.answer([resp.OK])
        else:
            self._refuse(results[0])
            self._finish([])
