"""One connection to a Valkey server. It never reconnects, follows a redirect or sends anything twice.

`WAIT` covers only the writes that came before it on the same socket, so a hidden reconnection would make its answer
meaningless.
"""

import asyncio
import os
import ssl
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Any, cast

import hiredis

from seawall.base.futures import from_callback
from seawall.engine.valkey.net.address import Address, Endpoint, is_ip_address
from seawall.engine.valkey.net.info import Info
from seawall.errors import Denied, Invalid, Unavailable

CONNECT_SECONDS = 2.0

_NAME_MISMATCHES = 62, 64  # OpenSSL's X509_V_ERR_HOSTNAME_MISMATCH and X509_V_ERR_IP_ADDRESS_MISMATCH

Argument = bytes | str | int | float
Replies = Callable[[list[Any] | None], None]
"""A callback for the replies to a batch of commands. It gets `None` if the connection ended first."""

pack: Callable[[Any], bytes] = hiredis.pack_command


class Refused(Unavailable):
    """Valkey answered a command with an error."""

    def __init__(self, endpoint: Endpoint, reply: str) -> None:
        super().__init__(f"Valkey at {endpoint} says: {reply}")
        self.reply_code = reply.partition(" ")[0]
        """The error's first word, such as NOPERM."""


class NobodyThere(Unavailable):
    """The connection was refused: the host is up, and nothing listens on the port."""


class Connection(asyncio.Protocol):
    """Sends pipelined commands, and hands each batch its replies in order."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.clustered = False
        """Whether the server said, at login, that it is in cluster mode."""
        self.cause = ""
        """Why the connection ended. Empty while it is open."""
        self.on_unasked: Callable[[Any], None] | None = None
        """Set on a connection for subscriptions. It then gets every frame that arrives."""
        self.on_lost: Callable[[], None] = lambda: None
        self._reader: Any = hiredis.Reader()
        self._expected: deque[tuple[int, Replies]] = deque()
        self._replies: list[Any] = []
        self._unsent: list[bytes] = []
        self._heard = monotonic()
        self._denies_config = False

    @property
    def silence(self) -> float:
        """For how many seconds the server has sent nothing while a reply was due. 0 if none is due."""
        return monotonic() - self._heard if self._expected or self.on_unasked else 0.0

    def send(self, commands: list[bytes], then: Replies | None = None) -> None:
        """Sends packed commands, and later calls `then` with their replies.

        A subscriber's connection takes no `then`.
        """
        if self.cause:
            if then:
                asyncio.get_running_loop().call_soon(then, None)
            return
        if then:
            if not self._expected:
                self._heard = monotonic()
            self._expected.append((len(commands), then))
        if self._unsent:
            commands, self._unsent = self._unsent + commands, []
        self._transport.write(b"".join(commands))

    def send_soon(self, command: bytes) -> None:
        """On a subscriber's connection, sends a command in one write with the others of this turn of the loop."""
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self.send, [])
        self._unsent.append(command)

    async def call(self, *command: Argument, timeout: float = CONNECT_SECONDS) -> Any:
        """Runs one command. Raises `Refused` for an error reply, and `Unavailable` if there is no reply in time."""
        answer: asyncio.Future[list[Any] | None] = from_callback(lambda then: self.send([pack(command)], then))
        try:
            async with asyncio.timeout(timeout):
                replies = await answer
        except TimeoutError:
            raise Unavailable(f"Valkey at {self.endpoint} did not answer in {timeout:g} s") from None
        if replies is None:
            raise Unavailable(self.cause)
        if isinstance(replies[0], hiredis.ReplyError):
            raise Refused(self.endpoint, str(replies[0]))
        return replies[0]

    async def info(self, *sections: str, timeout: float = CONNECT_SECONDS) -> Info:
        text = await self.call("INFO", *sections, timeout=timeout)
        return Info(text if isinstance(text, bytes) else b"", self.endpoint)

    async def config(self, *names: str, timeout: float = CONNECT_SECONDS) -> dict[str, str]:
        """Reads settings, leaving out any that the server lacks or hides.

        If it denies CONFIG, it is not asked again.
        """
        if self._denies_config:
            return {}
        try:
            found = await self.call("CONFIG", "GET", *names, timeout=timeout)
        except Refused as refusal:
            if refusal.reply_code not in ("NOPERM", "ERR"):  # by an ACL, or since CONFIG is renamed or removed
                raise
            self._denies_config = True
            return {}
        pairs = found.items() if isinstance(found, dict) else ()
        return {name.decode(): value.decode(errors="replace") for name, value in pairs if isinstance(value, bytes)}

    def close(self, cause: str = "the connection was closed") -> None:
        """Aborts the connection. Every batch that awaits replies gets `None` at once."""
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
    """Connects and logs in, in RESP3. Raises `Denied` or `Unavailable`, or `Invalid` if the server is a Sentinel."""
    try:
        async with asyncio.timeout(CONNECT_SECONDS):
            connection = await _dial(address, endpoint)
    except TimeoutError:
        raise Unavailable(f"cannot connect to Valkey at {endpoint}: no answer in {CONNECT_SECONDS:g} s") from None
    except ConnectionRefusedError as error:
        raise NobodyThere(f"cannot connect to Valkey at {endpoint}: {os.strerror(error.errno or 0)}") from None
    except (OSError, UnicodeError) as error:
        cause = str(error) or "it closed the connection"
        if _is_name_mismatch(error):
            cause += "; in a cluster, set each server's cluster-announce-hostname to a name that its certificate has"
        raise Unavailable(f"cannot connect to Valkey at {endpoint}: {cause}") from None
    login = () if address.password is None else ("AUTH", address.user, address.password)
    try:
        hello = await connection.call("HELLO", 3, *login, "SETNAME", "seawall")
        mode = hello.get(b"mode") if isinstance(hello, dict) else None
        if mode == b"sentinel":
            raise Invalid(
                f"{endpoint} is a Sentinel, which holds no data: name the primary and its replicas instead, as in "
                "valkey://HOST:6379,HOST:6379. A node follows the failovers that Sentinel makes among them"
            )
        connection.clustered = mode == b"cluster"
        if address.db:
            await connection.call("SELECT", address.db)
    except BaseException as error:
        connection.close()
        if isinstance(error, Unavailable):
            raise _why_not(endpoint, error) from None
        raise
    return connection


async def _dial(address: Address, endpoint: Endpoint) -> Connection:
    """Opens the socket. With TLS, a server known by IP address may show a certificate for any of the URL's hosts."""
    names = [endpoint.host]
    if endpoint not in address.seeds and is_ip_address(endpoint.host):
        names += dict.fromkeys(seed.host for seed in address.seeds if not is_ip_address(seed.host))
    while True:
        name = names.pop(0) if address.tls else None
        try:
            _, connection = await asyncio.get_running_loop().create_connection(
                lambda: Connection(endpoint), *endpoint, ssl=address.tls, server_hostname=name
            )
            return connection
        except ssl.SSLCertVerificationError as error:
            if not (names and _is_name_mismatch(error)):
                raise


def _is_name_mismatch(error: Exception) -> bool:
    return isinstance(error, ssl.SSLCertVerificationError) and error.verify_code in _NAME_MISMATCHES


def _why_not(endpoint: Endpoint, error: Unavailable) -> Denied | Unavailable:
    if not isinstance(error, Refused):
        return Unavailable(f"{error}; does the URL's scheme match its use of TLS?")
    if error.reply_code == "WRONGPASS":
        return Denied(f"Valkey at {endpoint} refused the user or the password")
    if error.reply_code == "NOAUTH":
        return Denied(f"Valkey at {endpoint} needs a password: write the URL like valkey://:PASSWORD@HOST:PORT")
    return error
