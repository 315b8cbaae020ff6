"""Calls to one server, wherever it runs and whoever started it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from typing import Any, TypeVar

from seawall.cluster.inspect.members import Member, View, parse_all
from seawall.engine.valkey.net.address import Address, Endpoint
from seawall.engine.valkey.net.connection import CONNECT_SECONDS, Argument, Connection, Refused, connect
from seawall.engine.valkey.net.info import Info

T = TypeVar("T")
R = TypeVar("R")

AT_ONCE = 64
ACL_RULES = "~* +@admin +@connection +cluster +info +get +set +migrate +restore-asking +flushall"
ACL_ADVICE = f"on every server, give the URL's user the ACL rules `{ACL_RULES}`"
TIMEOUT_S = 60.0
"""How long to wait for a server that shows no sign of progress."""


class Remote:
    """A server to send commands to. Each call opens a connection of its own."""

    def __init__(self, endpoint: Endpoint, address: Address, hostname: str = "") -> None:
        """`address` says how to log in. With TLS, `hostname` is the name that the certificate should have."""
        self.endpoint, self.address = endpoint, address
        self._dialled = address.dialled(endpoint, hostname)

    def __str__(self) -> str:
        return str(self.endpoint)

    async def connect(self) -> Connection:
        return await connect(self.address, self._dialled)

    @contextlib.asynccontextmanager
    async def connected(self) -> AsyncIterator[Connection]:
        with contextlib.closing(await self.connect()) as connection:
            yield connection

    async def call(self, *command: Argument, timeout: float = CONNECT_SECONDS) -> Any:
        """Runs one command. Raises `Refused` for an error reply, and `Unavailable` if there is no reply."""
        async with self.connected() as connection:
            return await connection.call(*command, timeout=timeout)

    async def info(self, section: str) -> Info:
        async with self.connected() as connection:
            return await connection.info(section)

    async def view(self) -> View:
        """The cluster's members as this server sees them, by endpoint. Members that lost their address share one."""
        return {member.endpoint: member for member in await self.members()}

    async def members(self) -> list[Member]:
        return parse_all(await self.call("CLUSTER", "NODES"))


@contextlib.contextmanager
def ignoring_plain_error() -> Iterator[None]:
    """Ignores an `ERR` reply, which means that the command has nothing to do or that the server lacks it.

    Other refusals, such as an ACL's, are raised.
    """
    try:
        yield
    except Refused as refusal:
        if refusal.reply_code != "ERR":
            raise


async def for_each(work: Callable[[T], Awaitable[R]], items: Iterable[T]) -> list[R]:
    """Runs `work` on each item, `AT_ONCE` at a time. It lets all of them end before it raises the first error."""
    room = asyncio.Semaphore(AT_ONCE)

    async def one(item: T) -> R:
        async with room:
            return await work(item)

    results = await asyncio.gather(*map(one, items), return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results  # type: ignore[return-value]


async def uninterrupted(work: Awaitable[None]) -> None:
    """Awaits `work`. If the caller is cancelled, the cancellation takes effect only once the work is done."""
    task = asyncio.ensure_future(work)
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.wait([task])
        raise
