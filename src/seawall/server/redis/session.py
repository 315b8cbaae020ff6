"""A Redis client's connection. Its commands become batches for the engine, and their replies go out in order.

All the commands of one read make one batch, and one batch is under way at a time. A run of GETs, SETs or PUBLISHes is
one operation, so that little Python runs for each.
"""

import asyncio
from collections.abc import Callable, Coroutine, Iterator
from functools import partial
from itertools import chain, groupby
from operator import itemgetter
from typing import Any, cast

from seawall.base.limits import MAX_ARGUMENTS, MAX_REQUEST_BEFORE_AUTH_BYTES, MAX_REQUEST_BYTES
from seawall.base.tasks import spawn
from seawall.engine.contract import Get, Op, Set
from seawall.errors import Error, Overloaded
from seawall.server.access import Rights
from seawall.server.rate_limits import RateLimits
from seawall.server.redis.pubsub import NAMES_PER_TURN, Subscriber
from seawall.server.redis.table import RUNS, Spec, Trait, look_up
from seawall.server.resp import replies
from seawall.server.resp.arguments import Refusal
from seawall.server.resp.connection import ARGUMENT_OVERHEAD_BYTES, REPLY_CHUNK_BYTES, Connection
from seawall.server.resp.replies import Reply
from seawall.wire import resp
from seawall.wire.resp.parser import Command

HOLD_SECONDS = 5.0
"""How long a write waits for room in a feed. Redis's protocol carries no timeout."""
MAX_BATCH_OPS = 4096
"""Once a batch has so many operations, the remaining commands of a read wait for the next."""

_Pending = tuple[Callable[..., Reply], int, int]
"""What makes a reply from results, how many results it takes, and how many commands it answers."""

_COPIED_BYTES = 64 * 1024
_FAULT = "the node failed on one of its commands: see the log"
_name = itemgetter(0)


class _Transaction:
    __slots__ = ("arguments", "commands", "failed", "size")

    def __init__(self) -> None:
        self.commands: list[tuple[Spec, Command]] = []
        self.size = self.arguments = 0
        self.failed = False


class RedisSession:
    __slots__ = (
        "_on_drained",
        "_ops",
        "_paid",
        "_plain",
        "_replies",
        "_subscriber",
        "_task",
        "_transaction",
        "_writes",
        "authenticated",
        "busy",
        "connection",
        "db",
        "id",
        "name",
        "node",
        "null",
        "port",
        "rights",
        "version",
    )

    rights: Rights

    def __init__(self, connection: Connection) -> None:
        self.connection, self.port, self.node = connection, connection.port, connection.port.node
        self.id = next(self.port.ids)
        self.busy = self._writes = False
        self._paid = 0  # how many of the commands put back are already counted against a rate
        self._ops: list[Op] = []
        self._replies: list[bytes | _Pending] = []
        self._subscriber: Subscriber | None = None
        self._task: asyncio.Task[None] | None = None
        self._on_drained: Callable[[], None] | None = None  # what goes on once the outbox is empty
        self.reset()

    # What commands do

    def say(self, reply: bytes) -> None:
        self._replies.append(reply)

    def read(self, op: Op, reply: Callable[[Any], Reply], commands: int = 1) -> None:
        if not self.rights.unlimited:
            self.rights.check(op)
        self._ops.append(op)
        self._replies.append((reply, 1, commands))

    def write(self, op: Op, reply: Callable[[Any], Reply], commands: int = 1) -> None:
        self.read(op, reply, commands)
        self._writes = True

    def read_all(self, batch: list[Op], reply: Callable[..., Reply]) -> None:
        for op in () if self.rights.unlimited else batch:
            self.rights.check(op)
        self._ops += batch
        self._replies.append((reply, len(batch), 1))

    def write_all(self, batch: list[Op], reply: Callable[..., Reply]) -> None:
        self.read_all(batch, reply)
        self._writes = True

    def wait_for(self, work: Coroutine[Any, Any, None], commands: int = 1) -> None:
        """Runs a command that has to await the node. Later commands wait for it."""
        self._task = spawn(self._await(work, commands), "a Redis client's command")

    async def flush(self) -> None:
        """For a long command under `wait_for`: sends its replies so far, and lets other connections have a turn."""
        said, self._replies = cast(list[bytes], self._replies), []
        self.connection.send(said)
        if self.connection.backed_up and self.connection.open:
            room = asyncio.Event()
            self._on_drained = room.set
            await room.wait()
        else:
            await asyncio.sleep(0)

    def subscriber(self) -> Subscriber:
        if self._subscriber is None:
            self._subscriber = Subscriber(self)
        return self._subscriber

    @property
    def may_wait(self) -> bool:
        """Whether the command at hand may use `wait_for`. One that runs alone may, unless `EXEC` is running it."""
        return not self._replies

    @property
    def only_subscribing(self) -> bool:
        return self.version == 2 and bool(self._subscriber)

    def use(self, version: int) -> None:
        self.version, self.null = version, resp.NULL[version]
        if self._subscriber:
            self._subscriber.use(version)

    def log_in(self, rights: Rights) -> None:
        if self._subscriber and rights is not self.rights:
            raise Refusal("ERR unsubscribe before you give another token")
        self.rights = rights
        access = self.port.access
        self.authenticated = authenticated = rights is not access.unauthenticated or not access.needs_token
        if authenticated:
            self.connection.recognise(rights.expires)
        self.connection.reader.max_request = MAX_REQUEST_BYTES if authenticated else MAX_REQUEST_BEFORE_AUTH_BYTES
        self._note_mode()

    async def unsubscribe_from_all(self, reason: str) -> None:
        if self._subscriber:
            await self._subscriber.drop_all(reason)

    def reset(self) -> None:
        """`unsubscribe_from_all` comes first."""
        self.db, self.name = 0, b""
        self._transaction: _Transaction | None = None
        self.use(2)
        self.log_in(self.port.access.unauthenticated)

    def multi(self) -> None:
        self._transaction = _Transaction()
        self.say(resp.OK)

    def exec(self) -> None:
        transaction = self._end_transaction("EXEC")
        if transaction.failed:
            raise Refusal("EXECABORT Transaction discarded because of previous errors.")
        ops, replies, db = len(self._ops), len(self._replies), self.db
        self.say(b"*%d\r\n" % len(transaction.commands))
        for spec, command in transaction.commands:
            self._handle(spec, command)
            if isinstance(reply := self._replies[-1], bytes) and reply.startswith(b"-NOPERM"):
                cause = reply[1:-2].decode(errors="replace")
            elif len(self._ops) - ops > 2 * MAX_ARGUMENTS:
                cause = "the transaction is larger than one command may be"
            else:
                continue
            del self._ops[ops:], self._replies[replies:]  # none of them has run yet
            self.db = db
            raise Refusal(f"EXECABORT Transaction discarded because of: {cause}")

    def discard(self) -> None:
        self._end_transaction("DISCARD")
        self.say(resp.OK)

    # As the connection's session

    def received(self, commands: list[Command]) -> None:
        command = commands[0]
        if self.port.rate_limits and not (commands := self._apply_rate_limits(self.port.rate_limits, commands)):
            return
        if self.port.stopping:
            self._replies.append(replies.failure(Overloaded("the node is stopping", retry_after=1)) * len(commands))
        elif len(commands) > 1:
            self._plan_all(commands)
        # Most clients send one command and wait. For a lone GET or SET, making a plan costs more than the work.
        elif self._plain and command[0] in (b"GET", b"get") and len(command) == 2:
            self.busy = self.connection.holding = True
            self.node.read((Get(self.db, (command[1],)),), self._got)
            return
        elif self._plain and command[0] in (b"SET", b"set") and len(command) == 3:
            self.busy = self.connection.holding = True
            self.node.write((Set(self.db, (command[1],), (command[2],)),), self._stored, HOLD_SECONDS)
            return
        else:
            self._plan(command)

        self.busy = self.connection.holding = True
        if self._writes:
            self.node.write(self._ops, self._finish, HOLD_SECONDS)
        elif not self._task:
            self.node.read(self._ops, self._finish)

    def drained(self) -> None:
        if self._on_drained:
            self._go_on()
        elif self.connection.holding and not self.busy:
            self.connection.answer([])

    def closed(self, reason: str) -> None:
        subscriber, self._subscriber = self._subscriber, None
        if subscriber is not None:
            subscriber.close(reason)
        self._go_on()

    def _go_on(self) -> None:
        go_on, self._on_drained = self._on_drained, None
        if go_on:
            go_on()

    def _apply_rate_limits(self, rate_limits: RateLimits, commands: list[Command]) -> list[Command]:
        """Those that may run now. A refusal in the middle of a pipeline would leave it half done, so the rest wait."""
        if self.port.stopping:
            return commands
        count, wait = self._paid, 0.0
        if not count:
            count, wait = rate_limits.reserve(
                self.connection.address, len(commands), self.rights.token if self.authenticated else None
            )
        if wait:
            self._put_back(commands, count)
            self.busy = self.connection.holding = True
            asyncio.get_running_loop().call_later(wait, self._finish, [])
            return []
        self._put_back(commands[count:], 0)
        return commands[:count]

    def _put_back(self, commands: list[Command], paid: int | None = None) -> None:
        self._paid = len(commands) if paid is None else paid
        self.connection.put_back(commands)

    def _plan_all(self, commands: list[Command]) -> None:
        if commands[0][0] == commands[-1][0] and self._plan_run(commands):
            return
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
                taken = len(self._ops) < MAX_BATCH_OPS and self._plan(command)
                planned += taken
                if not taken or self._task or self.connection.session is not self or not self.connection.open:
                    self._put_back(commands[planned:])
                    return

    def _plan_run(self, commands: list[Command]) -> bool:
        """Takes them as one operation, if they are all one of the hottest commands."""
        run = RUNS.get(commands[0][0])
        if not (run and self._plain and set(map(len, commands)) == {run[0]}):
            return False
        names, *columns = zip(*commands)  # noqa: B905  (a keyword makes zip slower)
        return names.count(names[0]) == len(names) and run[1](self, *columns)

    def _subscribing_as_one(self, subscribes: list[Command]) -> list[Command]:
        """The first few, whose channels can be opened together. Each would otherwise wait for the engine in turn."""
        if not self.rights.unlimited or self._transaction or self._replies:
            return []
        channels = 0
        for count, command in enumerate(subscribes):
            channels += len(command) - 1
            if len(command) == 1 or channels > NAMES_PER_TURN:
                return subscribes[:count]
        return subscribes

    def _plan(self, command: Command) -> bool:
        """Returns false if the command must first wait for the replies to those before it."""
        transaction = self._transaction
        try:
            spec = look_up(command)
            traits = spec.traits
            if traits is not Trait.NONE and Trait.ALONE in traits and self._replies:
                return False
            if not self._plain:
                self._check_mode(spec)
            if transaction and Trait.NOT_QUEUED not in traits:
                self._queue(transaction, spec, command)
                return True
        except Refusal as refusal:
            self._reject(command, str(refusal))
            return True
        if self._subscriber and not self._replies:
            self._subscriber.catch_up()
        self._handle(spec, command)
        if traits is not Trait.NONE:
            self._note_mode()
        return True

    def _reject(self, command: Command, reason: str) -> None:
        """A command that cannot even start spoils a transaction. If it is the EXEC, it also ends it."""
        if command[0].lower() == b"exec":
            self._transaction = None
            self._note_mode()
            reason = f"EXECABORT Transaction discarded because of: {reason.removeprefix('ERR ')}"
        elif self._transaction:
            self._transaction.failed = True
        self.say(resp.error(reason))

    def _check_mode(self, spec: Spec) -> None:
        if not self.authenticated and Trait.BEFORE_AUTH not in spec.traits:
            raise Refusal("NOAUTH Authentication required.")
        if self.only_subscribing and Trait.WHILE_SUBSCRIBED not in spec.traits:
            raise Refusal(
                f"ERR Can't execute '{spec.name}': only (P|S)SUBSCRIBE / (P|S)UNSUBSCRIBE / PING / QUIT / RESET "
                "are allowed in this context"
            )

    def _note_mode(self) -> None:
        if not self._transaction:
            self.connection.retain(0)
        self._plain = self.rights.unlimited and not self._transaction and not self.only_subscribing

    def _queue(self, transaction: _Transaction, spec: Spec, command: Command) -> None:
        if Trait.NOT_IN_MULTI in spec.traits:
            raise Refusal(f"ERR Command '{spec.name}' not allowed inside a transaction")
        transaction.size += sum(map(len, command))
        transaction.arguments += len(command)
        if transaction.size > MAX_REQUEST_BYTES or transaction.arguments > MAX_ARGUMENTS:
            transaction.commands.clear()
            raise Refusal("ERR the transaction is larger than one command may be")
        if not self.connection.may_retain_more:
            raise Refusal("ERR the node has too many large requests under way: try again")
        transaction.commands.append((spec, command))
        self.connection.retain(transaction.size + ARGUMENT_OVERHEAD_BYTES * transaction.arguments)
        self.say(b"+QUEUED\r\n")

    def _end_transaction(self, name: str) -> _Transaction:
        transaction, self._transaction = self._transaction, None
        if not transaction:
            raise Refusal(f"ERR {name} without MULTI")
        return transaction

    def _handle(self, spec: Spec, command: Command) -> None:
        try:
            spec.handler(self, command)
        except (Refusal, Error) as error:
            self._refuse(error)

    def _refuse(self, error: Refusal | Error) -> None:
        if isinstance(error, Error):
            self.node.meter.failed(error)
        self.say(replies.failure(error) if isinstance(error, Error) else resp.error(str(error)))

    async def _await(self, work: Coroutine[Any, Any, None], commands: int = 1) -> None:
        try:
            await work
        except (Refusal, Error) as error:
            for _ in range(commands):
                self._refuse(error)
        except Exception:
            self.connection.cut_off(_FAULT)
            raise
        finally:
            self._task = None
        self._note_mode()
        self._finish([])

    def _finish(self, results: list[Any]) -> None:
        pending, wrote = self._replies, self._writes
        self._ops, self._replies, self._writes = [], [], False
        self._reply(iter(pending), results, 0, urgent=wrote)

    def _reply(self, pending: Iterator[bytes | _Pending], results: list[Any], at: int, urgent: bool) -> None:
        """Makes and sends the replies, from result `at` on. It stops while the connection is backed up.

        No message may come between the parts, which can be inside one array. Those that the link already holds are
        moved behind the replies. It takes no more while the socket is full, and this goes on before it does.
        """
        connection, size = self.connection, 0
        frames: list[bytes] = []
        for item in pending:
            if isinstance(item, bytes):
                reply: Reply = item
            else:
                make, count, commands = item
                reply = self._make_reply(make, results[at : at + count], commands)
                at += count
            if isinstance(reply, bytes):
                frames.append(reply)
                size += len(reply)
            else:
                frames += reply
                size += sum(map(len, reply))
            if size >= REPLY_CHUNK_BYTES:
                connection.send(frames)
                frames, size, urgent = [], 0, True
                if not connection.open:
                    break
                if connection.backed_up:
                    if connection.link and (messages := connection.link.take_frames()):
                        pending = chain(pending, messages)
                    self._on_drained = partial(self._reply, pending, results, at, urgent)
                    return
        if urgent or connection.session is not self or size >= _COPIED_BYTES:
            self.answer(frames)
        else:
            self._answer_read(frames)

    def _make_reply(self, make: Callable[..., Reply], results: list[Any], commands: int) -> Reply:
        for result in results:
            if isinstance(result, Error):
                self.node.meter.failed(result)
                return replies.failure(result) * commands
        try:
            return make(*results)
        except Exception:
            self.connection.cut_off(_FAULT)  # or its client would wait for ever
            raise

    def _answer_read(self, frames: list[bytes]) -> None:
        """Not put off if a message could overtake it, or under TLS, which sends nothing once the client has ended."""
        if self._subscriber is not None or self.connection.tls:
            self.answer(frames)
        else:
            self.port.burst.add(self, frames)

    def answer(self, frames: list[bytes]) -> None:
        self.busy = False
        self.connection.answer(frames)

    def _got(self, results: list[Any]) -> None:
        found = results[0]
        if type(found) is list and len(found[0] or b"") < _COPIED_BYTES:
            self._answer_read([self.null if found[0] is None else b"$%d\r\n%b\r\n" % (len(found[0]), found[0])])
        else:
            self._replies.append((lambda found: replies.values(found, self.null), 1, 1))
            self._finish(results)

    def _stored(self, results: list[Any]) -> None:
        if type(results[0]) is int:
            self.busy = False
            self.connection.answer([resp.OK])
        else:
            self._replies.append((replies.ok, 1, 1))
            self._finish(results)
