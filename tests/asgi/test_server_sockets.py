"""`Feeds` takes no other socket for a request's own, and no other server's stop for that of its own."""

import asyncio
import os
import socket
from types import SimpleNamespace

from seawall.asgi import server_sockets
from seawall.asgi.server_sockets import ServerSocket
from seawall.asgi.stopping import Stopping


class Cycle:
    """Holds a transport, as the object behind a server's `send` does."""

    def __init__(self, sock):
        self.transport = SimpleNamespace(get_extra_info={"socket": sock}.get)
        self.scope = {"type": "http", "server": sock.getsockname()}

    async def send(self, message):
        pass

    def visit(self, stopping):
        return stopping.visit(self.scope, asyncio.Queue().get, self.send)


def test_a_later_connection_with_the_same_descriptor_is_not_cut_where_sockets_have_no_inodes(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener, monkeypatch.context() as patch:
        patch.setattr(server_sockets, "os", SimpleNamespace(fstat=lambda descriptor: SimpleNamespace(st_ino=0)))
        with socket.create_connection(listener.getsockname()), listener.accept()[0] as first:
            known = ServerSocket.of(first)
            assert not known.closed
            with socket.create_connection(listener.getsockname()) as browser, listener.accept()[0] as second:
                os.dup2(second.fileno(), first.fileno())
                known.cut()
                second.sendall(b"whole")
                assert browser.recv(5) == b"whole"


async def test_a_server_is_not_stopped_by_another_at_the_same_port_of_another_address():
    stopping = Stopping()
    with socket.create_server(("127.0.0.1", 0)) as ours:
        other = socket.create_server(("127.0.0.2", ours.getsockname()[1]))
        with other, socket.create_connection(ours.getsockname()), ours.accept()[0] as connection:
            server = Cycle(connection).visit(stopping).server
        assert not server.stopping
    assert server.stopping


async def test_a_server_of_http_3_is_not_taken_to_have_stopped_listening():
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        sock.bind(("127.0.0.1", 0))
        assert not Cycle(sock).visit(Stopping()).server.stopping


def test_a_connection_is_cut_by_the_ports_in_its_scope_when_those_are_text():
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname(), timeout=10) as browser,
        listener.accept()[0],
    ):
        addresses = {"server": listener.getsockname(), "client": browser.getsockname()}
        scope = {name: (host, str(port)) for name, (host, port) in addresses.items()}
        server_sockets.cut_by_address([server_sockets.ends_of(scope)])
        assert browser.recv(1) == b""
