"""One connection to a Valkey server. It never reconnects, redirects or sends anything twice.

So a `WAIT` is known to have followed its writes on the same socket, which is all that makes its answer mean something.
"""

import asyncio
import os
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Any, cast

import hiredis

from seawall.engine.valkey.address import Address, Endpoint
from seawall.errors import Denied, Unavailable

CONNECT_SECONDS = 2.0

Argument = bytes | str | int | float
Replies = Callable[[list[Any] | None], None]
"""Gets the replies to some commands, or `None` if the connection ended first."""

pack: Callable[[Any], bytes] = hiredis.pack_command


class Refused(Unavailable):
    """Valkey answered a command with an error."""


class NobodyThere(Unavailable):
    """The host is up, and nothing listens on the port."""


class Connection(asyncio.Protocol):
    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.cause = ""
        """Why it ended."""
        self.on_unasked: Callable[[Any], None] | None = None
        """If set, gets every frame: the connection is for subscriptions."""
        self.on_lost: Callable[[], None] = lambda: None
        self._reader: Any = hiredis.Reader()
        self._expected: deque[tuple[int, Replies]] = deque()
        self._replies: list[Any] = []
        self._heard = monotonic()

    @property
    def silence(self) -> float:
        """How long it has owed a reply and sent nothing."""
        return monotonic() - self._heard if self._expected or self.on_unasked else 0.0

    def send(self, commands: list[bytes], then: Replies | None = None) -> None:
        """Sends packed commands. On a connection for subscriptions there is no `then`."""
        if self.cause:
            if then:
                asyncio.get_running_loop().call_soon(then, None)
            return
        if then:
            if not self._expected:
                self._heard = monotonic()
            self._expected.append((len(commands), then))
        self._transport.write(b"".join(commands))

    async def call(self, *command: Argument, timeout: float = CONNECT_SECONDS) -> Any:
        answer: asyncio.Future[list[Any] | None] = asyncio.get_running_loop().create_future()
        self.send([pack(command)], lambda replies: None if answer.done() else answer.set_result(replies))
        try:
            async with asyncio.timeout(timeout):
                replies = await answer
        except TimeoutError:
            raise Unavailable(f"Valkey at {self.endpoint} did not answer in {timeout:g} s") from None
        if replies is None:
            raise Unavailable(self.cause)
        if isinstance(replies[0], hiredis.ReplyError):
            raise Refused(f"Valkey at {self.endpoint} says: {replies[0]}")
        return replies[0]

    async def info(self, *sections: str, timeout: float = CONNECT_SECONDS) -> dict[str, str]:
        return fields(await self.call("INFO", *sections, timeout=timeout))

    def close(self, cause: str = "the connection was closed") -> None:
        """Whoever waits for a reply hears at once that none will come."""
        if not self.cause:
            self.cause = f"lost Valkey at {self.endpoint}: {cause}"
            self._transport.abort()
            self.on_lost()
            while self._expected:
                self._expected.popleft()[1](None)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        self.close(str(error or "it closed the connection"))

    def data_received(self, data: bytes) -> None:
        self._heard = monotonic()
        self._reader.feed(data)
        frames = []
        try:
            while (frame := self._reader.gets()) is not False:
                frames.append(frame)
        except hiredis.ProtocolError:
            self.close("what listens there does not speak RESP")
            return
        if self.on_unasked:
            for frame in frames:
                self.on_unasked(frame)
            return
        replies, expected = self._replies, self._expected
        replies += frames
        while expected and len(replies) >= expected[0][0]:
            count, then = expected.popleft()
            answered = replies[:count]
            del replies[:count]
            then(answered)


async def connect(address: Address, endpoint: Endpoint) -> Connection:
    """Logs in, in RESP3. Raises `Denied` or `Unavailable`."""
    connection = Connection(endpoint)
    try:
        async with asyncio.timeout(CONNECT_SECONDS):
            await asyncio.get_running_loop().create_connection(lambda: connection, *endpoint, ssl=address.tls)
    except TimeoutError:
        raise Unavailable(f"cannot connect to Valkey at {endpoint}: no answer in {CONNECT_SECONDS:g} s") from None
    except ConnectionRefusedError as error:
        raise NobodyThere(f"cannot connect to Valkey at {endpoint}: {os.strerror(error.errno or 0)}") from None
    except OSError as error:
        cause = str(error) or "it closed the connection"
        raise Unavailable(f"cannot connect to Valkey at {endpoint}: {cause}") from None
    login = () if address.password is None else ("AUTH", address.user, address.password)
    try:
        await connection.call("HELLO", 3, *login, "SETNAME", "seawall")
        if address.db:
            await connection.call("SELECT", address.db)
    except BaseException as error:
        connection.close()
        if isinstance(error, Unavailable):
            raise _why_not(endpoint, error) from None
        raise
    return connection


def fields(text: bytes) -> dict[str, str]:
    """The lines of INFO or CLUSTER INFO."""
    return dict(line.split(":", 1) for line in text.decode(errors="replace").splitlines() if ":" in line)


def _why_not(endpoint: Endpoint, error: Unavailable) -> Denied | Unavailable:
    if not isinstance(error, Refused):
        return Unavailable(f"{error}; does the URL's scheme match its use of TLS?")
    if "WRONGPASS" in str(error):
        return Denied(f"Valkey at {endpoint} refused the user or the password")
    if "NOAUTH" in str(error):
        return Denied(f"Valkey at {endpoint} needs a password: write the URL like valkey://:PASSWORD@HOST:PORT")
    return error
