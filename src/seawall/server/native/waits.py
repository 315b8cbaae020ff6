"""A native connection's long polls: for changes to a map's keys, and for the end of a lease.

They change nothing, so a node that is stopping does not wait for them.
"""

import asyncio
from collections.abc import Callable

from seawall.base.tasks import spawn
from seawall.errors import Error, Invalid, Overloaded
from seawall.server.native.requests import Scope, exactly, map_name, number
from seawall.wire import resp
from seawall.wire.resp import failures

MAX_WAITS = 10_000
WAITS = frozenset([b"SW.CHANGES", b"SW.AWAIT"])


class NativeWaits:
    """The long polls that one connection has open, each as a task, by request id."""

    __slots__ = ("_scope", "_send", "_tasks")

    def __init__(self, scope: Scope, send: Callable[[list[bytes]], object]) -> None:
        self._scope, self._send = scope, send
        self._tasks: dict[int, asyncio.Task[None]] = {}

    def start(self, name: bytes, id: int, arguments: list[bytes], timeout: float) -> None:
        if len(self._tasks) >= MAX_WAITS:
            raise Overloaded(f"this connection has {MAX_WAITS:,} requests that wait")
        if id in self._tasks:
            raise Invalid(f"request {id} is already waiting")
        self._tasks[id] = spawn(self._answer(name, id, arguments, timeout), "a request that waits")

    def cancel(self, id: int) -> None:
        """Ends a long poll, and answers it with null."""
        if task := self._tasks.pop(id, None):
            task.cancel()
            self._send([b"*2\r\n:%d\r\n" % id, resp.NULL[3]])

    def close(self) -> None:
        for task in self._tasks.values():
            task.cancel()
        self._tasks.clear()

    async def _answer(self, name: bytes, id: int, arguments: list[bytes], timeout: float) -> None:
        work = self._changes if name == b"SW.CHANGES" else self._lease
        try:
            reply = await work(arguments, timeout)
        except Error as error:
            reply = [resp.error(failures.to_text(error))]
        finally:
            if self._tasks.get(id) is asyncio.current_task():  # once it is cancelled, its id can be used again
                del self._tasks[id]
        self._send([b"*2\r\n:%d\r\n" % id, *reply])

    async def _changes(self, arguments: list[bytes], timeout: float) -> list[bytes]:
        name, epoch, after, wait = exactly(4, arguments)
        node, log = self._scope.node, (self._scope.db, map_name(name))
        self._scope.rights.require("read", name)
        began = node.engine.now()
        changed, heard = await node.invalidations.after(log, epoch, number(after), number(wait) / 1000, timeout)
        if changed.encoded is None:
            keys: resp.Value = None if changed.keys is None else [item for pair in changed.keys for item in pair]
            changed.encoded = b"".join(map(resp.encode, (changed.epoch, changed.head, keys)))
        return [b"*4\r\n", changed.encoded, resp.integer(heard - began)]

    async def _lease(self, arguments: list[bytes], timeout: float) -> list[bytes]:
        key, token = exactly(2, arguments)
        self._scope.rights.require_on_keys("read", [key])
        return [resp.integer(await self._scope.node.leases.wait((self._scope.db, key, number(token)), timeout))]
