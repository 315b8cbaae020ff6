"""Opens connections to a fabric's nodes, one after another."""

import asyncio
import contextlib
import os
import secrets

from seawall.base import backoff
from seawall.client.connection.address import Address
from seawall.client.connection.packer import packed
from seawall.client.connection.stream import Owner, Stream
from seawall.errors import Denied, Overloaded, Unavailable


class Dialer:
    """Dials a fabric's nodes in rotation, from a random start. `silence` and `timeout` are in seconds.

    Every connection that it dials gives the same client id, so the node recognises a write that is sent again.
    """

    def __init__(self, address: Address, silence: float, timeout: float) -> None:
        self.address = address
        self._silence = silence
        self._timeout = min(timeout, silence) / (1 if len(address.nodes) < 2 else 5)
        self._private = None
        if not address.nodes:  # memory://, the only case in which the client imports the server
            from seawall.server.private import PrivateNode

            self._private = PrivateNode()
        self._next = backoff.jitter.randrange(len(address.nodes) or 1)
        login = (b"AUTH", b"default", address.token.encode(errors="surrogateescape")) if address.token else ()
        self._greeting, self._enquiry = (
            packed(b"HELLO", [3, *login]) + packed(b"SW.HELLO", [1, client, address.db, round(silence * 1000)])
            for client in (secrets.token_bytes(16), secrets.token_bytes(16))
        )

    async def dial(self, owner: Owner) -> Stream:
        """Tries each node once, and returns the first stream that completes its handshake."""
        full = None
        for _ in self.address.nodes or [None]:
            try:
                async with asyncio.timeout(self._timeout):
                    return await self._open(owner, self._greeting)
            except TimeoutError:
                cause = f"no answer in {self._timeout:g} s"
            except ConnectionRefusedError as error:
                cause = f"{os.strerror(error.errno or 0)}; is `seawall serve` running?"
            except (OSError, Unavailable) as error:
                cause = str(error) or "the connection was closed; does the URL's scheme match the node's use of TLS?"
            except Overloaded as error:
                full = Overloaded(f"cannot connect to {self.address}: {error}", 1 + backoff.delay(0, 2))
            except Denied as error:
                raise Denied(f"{self.address}: {error}") from None
        raise full or Unavailable(f"cannot connect to {self.address}: {cause}")

    async def find_sound_node(self) -> bool:
        """Returns whether some node can reach its engine. If so, that node is the next to be dialled."""
        for _ in self.address.nodes:
            with contextlib.suppress(OSError, Unavailable, Overloaded, Denied):
                async with asyncio.timeout(self._timeout):
                    stream = await self._open(Owner(), self._enquiry)
                stream.close()
                if not stream.cut_off:
                    self._next -= 1
                    return True
        return False

    async def close(self) -> None:
        if self._private:
            await self._private.close()

    async def _open(self, owner: Owner, greeting: bytes) -> Stream:
        loop, stream = asyncio.get_running_loop(), Stream(owner, greeting, self._silence, len(self.address.nodes) < 2)
        if self._private:
            transport, _ = await loop.create_connection(lambda: stream, sock=await self._private.dial())
        else:
            self._next = (self._next + 1) % len(self.address.nodes)
            host, port = self.address.nodes[self._next]
            transport, _ = await loop.create_connection(lambda: stream, host, port, ssl=self.address.tls)
        try:
            if error := await stream.ready:
                raise error
            if stream.lost.is_set():
                raise Unavailable("the node closed the connection")
        except BaseException:
            transport.abort()
            raise
        return stream
