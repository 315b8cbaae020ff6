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


class Remote:
    def __init__(self, endpoint: Endpoint, address: Address, hostname: str = "") -> None:
        """`address` says how to log in. Under TLS, a `hostname` is what the certificate will name."""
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
        """One command on a connection of its own. Raises `Unavailable`."""
        async with self.connected() as connection:
            return await connection.call(*command, timeout=timeout)

    async def info(self, section: str) -> Info:
        async with self.connected() as connection:
            return await connection.info(section)

    async def view(self) -> View:
        return {member.endpoint: member for member in await self.members()}

    async def members(self) -> list[Member]:
        return parse_all(await self.call("CLUSTER", "NODES"))


@contextlib.contextmanager
def ignoring_plain_error() -> Iterator[None]:
    """For a command that has nothing to do, or that the server lacks. Other refusals, such as an ACL's, are raised."""
    try:
        yield
    except Refused as refusal:
        if refusal.reply_code != "ERR":
            raise


async def for_each(work: Callable[[T], Awaitable[R]], items: Iterable[T]) -> list[R]:
    """A call to each of many servers. All have ended by the time that it raises the first error."""
    room = asyncio.Semaphore(AT_ONCE)

    async def one(item: T) -> R:
        async with room:
            return await work(item)

    results = await asyncio.gather(*map(one, items), return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results  # type: ignore[return-value]
