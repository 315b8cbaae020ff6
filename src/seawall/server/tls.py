"""The server's side of TLS, as a layer between a socket's transport and its protocol.

The event loop's own TLS closes a connection as soon as the client has finished sending, and drops whatever is written
after that. A client that sends a write and shuts its side would never learn the outcome. This layer stays half open, as
plain TCP does.
"""

import asyncio
import contextlib
import ssl
from typing import Any, cast

_RECORD_BYTES = 16 * 1024


class TlsLayer(asyncio.Transport, asyncio.Protocol):
    """It is the protocol of the socket's transport, and the transport of `protocol`.

    It holds nothing back: what is written is encrypted and passed on at once, so flow control is the socket's own.
    """

    def __init__(self, context: ssl.SSLContext, protocol: asyncio.Protocol, handshake_timeout_s: float) -> None:
        super().__init__()
        self.established: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        """Whether the handshake succeeded. Only if it did is `protocol` told of the connection."""
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=True)
        self._protocol = asyncio.Protocol()  # does nothing, until the handshake ends
        self._next_protocol: asyncio.Protocol | None = protocol
        self._handshake_timeout_s = handshake_timeout_s
        self._peer_ended = self._ended = self._writing_paused = False

    # As the socket's protocol

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._wire = cast(asyncio.Transport, transport)
        self._timer = asyncio.get_running_loop().call_later(self._handshake_timeout_s, self._wire.abort)

    def data_received(self, data: bytes) -> None:
        if self._ended or self._peer_ended:
            return
        self._incoming.write(data)
        try:
            if self._next_protocol:
                self._tls.do_handshake()
        except ssl.SSLWantReadError:
            self._flush()
            return
        except ssl.SSLError:
            self._fail()
            return
        if self._next_protocol:
            self._begin(self._next_protocol)
        self._decrypt()

    def eof_received(self) -> bool:
        """Both protocols frame their requests, so an end without TLS's own goodbye cannot pass for a whole request."""
        if not self._peer_ended:
            self._peer_ended = True
            if not self._protocol.eof_received():
                self.close()
        return True

    def pause_writing(self) -> None:
        self._writing_paused = True
        self._protocol.pause_writing()

    def resume_writing(self) -> None:
        self._writing_paused = False
        self._protocol.resume_writing()

    def connection_lost(self, error: Exception | None) -> None:
        self._end_handshake(succeeded=False)
        protocol, self._protocol = self._protocol, asyncio.Protocol()  # which leaves no reference cycle
        protocol.connection_lost(error)

    # As the protocol's transport

    def write(self, data: bytes | bytearray | memoryview) -> None:
        if self._ended:
            return
        try:
            written = self._tls.write(data) if data else 0
            while written < len(data):
                written += self._tls.write(memoryview(data)[written:])
        except ssl.SSLError:
            self._fail()
        else:
            self._flush()

    def can_write_eof(self) -> bool:
        return True

    def write_eof(self) -> None:
        self._say_goodbye()
        self._wire.write_eof()

    def close(self) -> None:
        self._say_goodbye()
        self._wire.close()

    def abort(self) -> None:
        self._wire.abort()

    def is_closing(self) -> bool:
        return self._wire.is_closing()

    def pause_reading(self) -> None:
        self._wire.pause_reading()

    def resume_reading(self) -> None:
        self._wire.resume_reading()

    def set_write_buffer_limits(self, high: int | None = None, low: int | None = None) -> None:
        self._wire.set_write_buffer_limits(high, low)

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        return self._tls.context if name == "sslcontext" else self._wire.get_extra_info(name, default)

    def _begin(self, protocol: asyncio.Protocol) -> None:
        self._flush()
        self._end_handshake(succeeded=True)
        was_paused, self._protocol = self._writing_paused, protocol
        protocol.connection_made(self)
        if was_paused:
            protocol.pause_writing()

    def _end_handshake(self, succeeded: bool) -> None:
        self._timer.cancel()
        self._next_protocol = None
        if not self.established.done():
            self.established.set_result(succeeded)

    def _decrypt(self) -> None:
        records, said_goodbye = [], False
        try:
            while self._incoming.pending and not said_goodbye:
                records.append(self._tls.read(_RECORD_BYTES))
                said_goodbye = not records[-1]
        except ssl.SSLWantReadError:  # the rest of a record has yet to come
            pass
        except ssl.SSLZeroReturnError:
            said_goodbye = True
        except ssl.SSLError:
            self._fail()
            return
        self._flush()  # reading can need an answer, as to a change of keys
        if data := b"".join(records):
            self._protocol.data_received(data)
        if said_goodbye:
            self.eof_received()

    def _flush(self) -> None:
        if self._outgoing.pending and not (self._ended or self._wire.is_closing()):
            self._wire.write(self._outgoing.read())

    def _say_goodbye(self) -> None:
        if not self._ended:
            with contextlib.suppress(ssl.SSLError):  # it asks to wait for the client's goodbye, which is not needed
                self._tls.unwrap()
            self._flush()
            self._ended = True

    def _fail(self) -> None:
        """Sends the alert that says what was wrong, if the socket takes it at once, and ends."""
        self._flush()
        self._ended = True
        self._wire.abort()
