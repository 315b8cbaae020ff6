"""The loop of a connection that speaks Seawall's own protocol. See docs/protocol.md.

Requests have ids and are answered in any order. The connection is never paused, so that credit and heartbeats get
through even while its requests wait.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from functools import partial
from time import monotonic
from typing import Any

from seawall.base.limits import (
    DATABASES,
    MAX_ARGUMENTS,
    MAX_KEY_BYTES,
    MAX_REQUEST_BYTES,
    MAX_TIMEOUT_S,
    MAX_VALUE_BYTES,
)
from seawall.base.names import shown
from seawall.base.tasks import spawn
from seawall.engine import contract as ops
from seawall.errors import Error, Invalid, Overloaded
from seawall.node.backpressure.wait_queues import Waiter
from seawall.node.calls import ignore
from seawall.server.gateway import Batch, Gateway, Plan
from seawall.server.native.feeds import NativeFeeds
from seawall.server.native.requests import PARSERS, Scope, number
from seawall.server.native.unmade import Answer, Unmade
from seawall.server.native.waits import WAITS, NativeWaits
from seawall.server.resp.arguments import Refusal, integer
from seawall.server.resp.connection import REPLY_CHUNK_BYTES, Connection, Session
from seawall.server.resp.replies import Reply
from seawall.wire import resp
from seawall.wire.resp import failures
from seawall.wire.resp.commands import ARGUMENT_OVERHEAD_BYTES, Command

MAX_OPEN_REQUESTS = 50_000
MAX_OPEN_BYTES = 2 * MAX_REQUEST_BYTES
_BEATS = 4
"""The heartbeats in one period of allowed silence."""
_NONE: frozenset[int] = frozenset()
_EXEMPT_FROM_RATES = frozenset([b"SW.ACK", b"SW.PAUSE", b"SW.RESUME", b"SW.TAKE", b"SW.CHANGES"])
_BEHIND_AFTER_S = 1.0
_PING, _BEHIND, _CUT_OFF = map(resp.push, ("ping", "behind", "cut-off"))


def _held_size(command: Command) -> int:
    """Roughly the bytes of memory that a parsed command takes."""
    return sum(map(len, command)) + ARGUMENT_OVERHEAD_BYTES * len(command)


def _is_exempt_from_rates(command: Command) -> bool:
    """A client over its rate must still be able to keep or end a lease, though not to store a value with it."""
    match command:
        case [b"SW.RENEW", _id, _timeout, _key, _token, _length]:
            return True
    return command[0] in _EXEMPT_FROM_RATES


def take_over(connection: Connection, gateway: Gateway, client: bytes, db: bytes, silence_ms: bytes) -> bytes:
    """Starts a native session on the connection, from the arguments of SW.HELLO. Returns the reply."""
    if not 8 <= len(client) <= 64 or integer(db) not in range(DATABASES) or not 100 <= integer(silence_ms) <= 60_000:
        raise Refusal("ERR SW.HELLO takes a client id of 8 to 64 bytes, a database, and 100 to 60,000 ms of silence")
    connection.session = NativeSession(connection, gateway, gateway.rights.own(client), int(db), int(silence_ms) / 1000)
    limits = {
        "max_value": MAX_VALUE_BYTES,
        "max_key": MAX_KEY_BYTES,
        "max_request": MAX_REQUEST_BYTES,
        "max_arguments": MAX_ARGUMENTS,
    }
    return resp.encode(limits | {"cut_off": int(gateway.node.peers.engine_health.cut_off)})


class NativeSession(Session):
    """Takes one native connection's commands, gathers its requests into batches, and sends their replies.

    A command is either a signal, which has no id and no reply, or a request. A request is one operation of the engine
    (`requests`), a long poll (`waits`), or about feeds and receivers (`feeds`).
    """

    def __init__(self, connection: Connection, gateway: Gateway, client: bytes, db: int, silence: float) -> None:
        scope = Scope(gateway.node, db, gateway.rights, monotonic())
        self._gateway, self._reads, self._writes = gateway, _Requests(gateway), _Requests(gateway)
        self._connection, self._port, self._node = connection, connection.port, connection.port.node
        self._client, self._scope, self._silence = client, scope, silence
        self._feeds, self._waits = NativeFeeds(connection, scope), NativeWaits(self._scope, connection.send)
        self._lowest_open = self._retired = 0
        self._timeout, self._timeout_text = MAX_TIMEOUT_S, b""  # in seconds, and as the client last wrote it
        self._open = self._open_bytes = 0  # requests taken and not yet answered
        self._deferred: list[tuple[float, Command]] = []  # requests waiting for the outbox to empty, and since when
        self._unmade = Unmade(copies=bool(self._node.engine.node))  # results waiting for the outbox to empty
        self._probes: list[int] = []
        self._cost = 0.0  # a moving average of the seconds that one request takes
        self._waiters: dict[int, Waiter] = {}  # batches held by backpressure, by the id of their first request
        self._tasks: set[asyncio.Task[None]] = set()
        self._has_written = False  # whether the commands now being read include a write
        self._quiet_beats = 0
        self._loop = asyncio.get_running_loop()
        self._timer = self._loop.call_later(silence / _BEATS, self._beat)
        self._signals: dict[bytes, Callable[..., None]] = {
            b"SW.PING": lambda: None,
            b"SW.MARK": self._probes.append,
            b"SW.DONE": self._raise_lowest_open,
            b"SW.BYE": self._bye,
            b"SW.CANCEL": self._waits.cancel,
            b"SW.CREDIT": self._feeds.credit,
            b"SW.TALLY": self._feeds.tally,
            b"SW.TOOSLOW": self._feeds.too_slow,
            b"SW.AHEAD": self._feeds.ahead,
            b"SW.RESYNC": self._feeds.resync,
            b"SW.UNSUBSCRIBE": self._feeds.unsubscribe,
        }
        if older := self._port.clients.get(client):
            older.finish("its client reconnected")
        self._port.clients[client] = connection

    @property
    def busy(self) -> bool:
        return bool(self._open)

    def received(self, commands: list[Command]) -> None:
        began = monotonic()
        for command in commands:
            if signal := self._signals.get(command[0]):
                self._signal(signal, command)
            elif len(command) < 3 or not (command[1].isdigit() and command[2].isdigit()) or len(command[1]) > 15:
                self._break_off(f"{shown(command[0])} is not followed by a request's id and timeout")
            else:
                try:
                    self._take(command)
                except Error as error:
                    self._answer(int(command[1]), error)
            if not self._connection.open:
                break
        self._submit()
        self._has_written = False
        self._port.turns.requests += len(commands)
        if self._probes:
            self._port.turns.time(began, len(commands))
            self._grant((monotonic() - began) / len(commands))

    def _grant(self, cost: float) -> None:
        """Answers the client's probes with its window: how many requests it may have on their way to the node.

        `cost` is the seconds that each request of this read took.
        """
        self._cost = (self._cost + cost) / 2
        window = self._node.loop_lag.window(self._client, self._cost)
        self._connection.send([resp.push("read", probe, window) for probe in self._probes])
        self._probes.clear()

    def drained(self) -> None:
        """The outbox has emptied: sends the replies that were kept back, and then takes the deferred requests."""
        if self._unmade.answers:
            unmade = self._unmade.take()
            self._open -= len(unmade)
            self._reply(unmade)
        if self._deferred and not self._connection.backed_up:
            deferred, self._deferred = self._deferred, []
            self._open -= len(deferred)
            self._open_bytes -= sum(_held_size(command) for _, command in deferred)
            self._connection.retain(0)
            now, timely = monotonic(), []
            for since, command in deferred:
                if (left := int(command[2]) - int(1000 * (now - since))) > 0:
                    timely.append([*command[:2], b"%d" % left, *command[3:]])
                else:
                    self._answer(int(command[1]), Overloaded("the connection's replies were not read in time"))
            self.received(timely)

    def closed(self, reason: str) -> None:
        self._timer.cancel()
        self._feeds.close(reason)
        self._waits.close()
        for waiter in self._waiters.values():
            self._node.wait_queues.cancel(waiter)
        self._waiters.clear()
        self._deferred.clear()
        self._unmade.take()
        self._signals.clear()  # they refer back to this session
        if self._port.clients.get(self._client) is self._connection:
            del self._port.clients[self._client]

    def _take(self, command: Command) -> None:
        """Starts one request, or defers it while the connection is backed up. Raises the error that refuses it."""
        name, id = command[0], int(command[1])
        if self._port.stopping:
            return  # unanswered, so its client sends it again to the next node
        if self._open >= MAX_OPEN_REQUESTS or self._open_bytes > MAX_OPEN_BYTES:
            raise Overloaded("this connection has too many requests under way")
        if command[2] != self._timeout_text:
            self._set_timeout(command[2])
        if self._deferred or (self._connection.outbox_size and self._connection.backed_up):
            if not self._connection.may_retain_more:
                raise Overloaded("the node has too many large requests under way")
            self._deferred.append((monotonic(), command))
            self._open += 1
            self._open_bytes += _held_size(command)
            self._connection.retain(self._open_bytes)
            return
        if self._port.rate_limits:
            self._gateway.charge(_is_exempt_from_rates(command))
        if parse := PARSERS.get(name):
            plan = parse(self._scope, command[3:])
            op = plan.ops[0]
            # A read that arrives with an earlier write joins that write's batch, and so sees it.
            writes = op.traits.writes
            batch = self._writes if writes or (self._has_written and not self._node.may_queue_writes) else self._reads
            batch.add(plan)
            batch.plans.append((id, plan))
            if writes and op.traits.on != "limiter":  # a limiter's debts are not stored, so a charge gets no receipt
                batch.ops[-1] = ops.Once(self._client, id, self._lowest_open, op)
                batch.size_bytes += sum(map(len, command))
                self._has_written = True
                if self._node.may_queue_writes:
                    self._submit_writes()
        elif name in WAITS:
            self._waits.start(name, id, command[3:], self._timeout)
        elif request := self._feeds.requests.get(name):
            self._feeds.timeout = self._timeout
            task = spawn(self._await(id, request(id, command[3:])), "a native request")
            self._open += 1
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        else:
            raise Invalid(f"unknown command {shown(name)}")

    def _set_timeout(self, text: bytes) -> None:
        """A batch has a single timeout, so a request with a noticeably different one starts a new batch."""
        timeout = min(number(text) / 1000, MAX_TIMEOUT_S)
        if abs(timeout - self._timeout) > min(timeout / 20, 0.1):
            self._submit()
            self._timeout = timeout
        self._timeout_text = text

    def _submit(self) -> None:
        if self._reads.plans:
            batch, self._reads = self._reads, _Requests(self._gateway)
            self._open += len(batch.plans)
            batch.read(partial(self._finish, batch), self._timeout, partial(self._answer_early, batch))
        if self._writes.plans:
            self._submit_writes()

    def _submit_writes(self) -> None:
        batch, self._writes = self._writes, _Requests(self._gateway)
        self._open += len(batch.plans)
        self._open_bytes += batch.size_bytes
        handlers = self._feeds.handlers(batch.plans[-1][0]) if self._node.may_queue_writes else ()
        done, early = partial(self._finish, batch), partial(self._answer_early, batch)
        if waiter := batch.write(done, self._timeout, self._feeds.caller, handlers, early):
            self._waiters[batch.plans[0][0]] = waiter

    def _finish(self, batch: _Requests, results: list[Any]) -> None:
        self._open -= len(results)
        self._open_bytes -= batch.size_bytes
        if self._waiters:
            self._waiters.pop(batch.plans[0][0], None)
        if batch.answered:
            self._answer_early(batch, dict(enumerate(results)))
        else:
            self._reply(zip(batch.plans, results, strict=True))

    def _answer_early(self, batch: _Requests, results: dict[int, Any]) -> None:
        """Answers the requests at these indexes of the batch, except those that are already answered."""
        news = results.keys() - batch.answered
        batch.answered = batch.answered | news
        self._reply((batch.plans[at], results[at]) for at in sorted(news))

    def _reply(self, answers: Iterable[Answer]) -> None:
        """Encodes and sends replies. While the connection is backed up, the results of reads are kept for later.

        Replies to writes are small, so they are always sent.
        """
        connection, size = self._connection, 0
        backed_up = connection.outbox_size and connection.backed_up
        frames: list[bytes] = []
        for (id, plan), result in answers:
            if backed_up and not plan.ops[0].traits.writes:
                if connection.open:
                    self._unmade.add(id, plan, result)
                    self._open += 1
                continue
            reply = self._failure(result) if isinstance(result, Error) else plan.encode(result)
            if isinstance(reply, bytes):
                frames.append(b"*2\r\n:%d\r\n%b" % (id, reply))
                size += len(reply)
            else:
                frames += b"*2\r\n:%d\r\n" % id, *reply
                size += sum(map(len, reply))
            if size >= REPLY_CHUNK_BYTES:
                connection.send(frames)
                frames, size, backed_up = [], 0, connection.backed_up or not connection.open
        if frames:
            connection.send(frames)

    async def _await(self, id: int, work: Coroutine[Any, Any, resp.Value]) -> None:
        try:
            self._answer(id, await work)
            self._feeds.answered(id)
        except Error as error:
            self._answer(id, error)
        except Exception:
            self._connection.cut_off("the node failed on one of its requests: see the log")
            raise
        finally:
            self._open -= 1

    def _answer(self, id: int, result: resp.Value | Error) -> None:
        reply = self._failure(result) if isinstance(result, Error) else resp.encode(result)
        self._connection.write(b"*2\r\n:%d\r\n%b" % (id, reply))

    def _failure(self, error: Error) -> bytes:
        self._node.meter.failed(error)
        return resp.error(failures.to_text(error))

    def _signal(self, signal: Callable[..., None], command: Command) -> None:
        try:
            signal(*map(number, command[1:]))
        except (Invalid, TypeError) as error:
            self._break_off(f"bad {command[0].decode()}: {error if isinstance(error, Invalid) else 'wrong arguments'}")

    def _raise_lowest_open(self, lowest_open: int) -> None:
        """The client will never again send a write with a lower id, so the next heartbeat drops those receipts."""
        self._lowest_open = max(self._lowest_open, lowest_open)

    def _bye(self) -> None:
        self._connection.finish("its client closed")
        # If this fails, the client's receipts expire in time, like those of a client that dies.
        retire: list[ops.Op] = [ops.Retire(self._client)]
        self._loop.call_soon(self._node.engine.write, retire, ignore)

    def _break_off(self, fault: str) -> None:
        self._connection.write(resp.error(f"ERR Protocol error: {fault}"))
        self._connection.finish(f"it broke the protocol: {fault}")

    def _beat(self) -> None:
        """Sends a heartbeat, cuts off a silent client, and drops the receipts that the client no longer needs.

        Silence is counted in beats rather than in time, so that a pause of the node is not blamed on the client.
        """
        connection = self._connection
        self._quiet_beats = 0 if connection.heard else self._quiet_beats + 1
        connection.heard = False
        if self._quiet_beats >= _BEATS:
            connection.cut_off(f"its client was silent for {self._silence:g} s")
            return
        if not connection.outbox_size:
            health = self._node.peers.engine_health
            connection.write(_PING if health.lag < _BEHIND_AFTER_S else _CUT_OFF if health.cut_off else _BEHIND)
        if self._retired < self._lowest_open:
            self._retired = self._lowest_open
            self._node.engine.write([ops.Retire(self._client, self._lowest_open)], self._retire_ended)
        self._timer = self._loop.call_later(self._silence / _BEATS, self._beat)

    def _retire_ended(self, results: list[Any]) -> None:
        if isinstance(results[0], Error):
            self._retired = 0  # the next beat tries again


class _Requests(Batch):
    """A batch, with the request id and the plan of each operation. It keeps those from its sending to its answer."""

    __slots__ = ("answered", "plans", "size_bytes")

    def __init__(self, gateway: Gateway) -> None:
        self.gateway, self.ops = gateway, []  # as `Batch` does, without the cost of a call for each batch
        self.plans: list[tuple[int, Plan[Reply]]] = []
        self.size_bytes = 0
        self.answered = _NONE
        """The indexes of the requests that were answered ahead of the rest."""
