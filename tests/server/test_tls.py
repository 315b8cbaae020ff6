"""TLS connections that are slow, damaged or never finished."""

import asyncio
import contextlib
import socket
import ssl

import pytest
import trustme

from tests.support.in_process import serving
from tests.support.raw import Raw, packed
from tests.support.waiting import TIMEOUT_S, until


@pytest.fixture
def authority():
    return trustme.CA()


@pytest.fixture
def trusting(authority):
    context = ssl.create_default_context()
    authority.configure_trust(context)
    return context


@pytest.fixture
def node(start_node, authority, tmp_path):
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "node.pem")
    return start_node("--tls-cert", tmp_path / "node.pem")


class ByHand:
    """A TLS client that decides what goes on the wire, and when."""

    def __init__(self, port, context):
        self.incoming, self.outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self.tls = context.wrap_bio(self.incoming, self.outgoing, server_hostname="127.0.0.1")
        self.wire = socket.create_connection(("127.0.0.1", port), TIMEOUT_S)
        while True:
            with contextlib.suppress(ssl.SSLWantReadError):
                self.tls.do_handshake()
                return
            self.wire.sendall(self.outgoing.read())
            self.incoming.write(self.wire.recv(65536))

    def close(self):
        self.wire.close()

    def rest(self):
        """All that the node sends before its goodbye."""
        plain = b""
        while data := self.wire.recv(65536):
            self.incoming.write(data)
            with contextlib.suppress(ssl.SSLWantReadError):
                while record := self.tls.read():
                    plain += record
                return plain
        raise EOFError


def test_a_request_may_come_a_byte_at_a_time(node, trusting):
    with contextlib.closing(ByHand(node.port, trusting)) as client:
        client.wire.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        client.tls.write(packed("PING", "QUIT"))
        for byte in client.outgoing.read():
            client.wire.sendall(bytes([byte]))
        assert client.rest() == b"+PONG\r\n+OK\r\n"


def test_a_damaged_record_ends_its_connection_and_runs_nothing(node, trusting):
    with contextlib.closing(ByHand(node.port, trusting)) as client:
        client.tls.write(packed("SET k v"))
        *whole, last = client.outgoing.read()
        client.wire.sendall(bytes([*whole, last ^ 1]))
        with contextlib.suppress(ConnectionResetError):
            while client.wire.recv(65536):  # until the node ends the connection
                pass
    with Raw(node.port) as raw:
        raw.socket = trusting.wrap_socket(raw.socket, server_hostname="127.0.0.1")
        assert raw.call("DBSIZE") == 0


@pytest.mark.slow
def test_large_values_pass_whole_to_a_slow_reader(node, trusting):
    value = bytes(range(251)) * 20_000
    with Raw(node.port, small_buffer=True) as raw:
        raw.socket = trusting.wrap_socket(raw.socket, server_hostname="127.0.0.1")
        raw.send([b"SET", b"k", value], *["MGET k"] * 10)
        assert raw.reply() == b"OK" and all(raw.reply() == [value] for _ in range(10))


async def test_a_client_that_never_finishes_its_handshake_is_dropped(tmp_path, authority, monkeypatch):
    monkeypatch.setattr("seawall.server.net.listener.HANDSHAKE_SECONDS", 0.05)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "node.pem")
    async with serving(tmp_path, tls_cert=tmp_path / "node.pem") as server:
        with Raw(server.port.number) as raw:
            assert await asyncio.to_thread(raw.rest) == b""
        await until(lambda: not server.port.room.arriving)
