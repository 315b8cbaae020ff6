"""Finds the sockets of the ASGI server that this process runs.

ASGI does not tell a request that its server is stopping, and gives it no way to drop a connection that has bytes
unsent. Both can be done with the server's sockets. Everything here finds nothing, and does no harm, where there are no
such sockets, as under a test client.
"""

import contextlib
import os
import socket
import stat
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from seawall.asgi.protocol import Receive, Scope, Send

MAX_CALLABLES_SEARCHED = 500

Place = int | str | bytes
"""Where a server listens: a TCP port, or the path of a Unix socket."""

Ends = tuple[Place, tuple[str, int]]
"""A TCP connection, by the server's port and the client's host and port."""

# With this flag, wrapping a descriptor leaves its blocking mode alone, whatever `socket.setdefaulttimeout` says.
_AS_IT_IS = socket.SOCK_STREAM | getattr(socket, "SOCK_NONBLOCK", 0)


class ServerSocket(NamedTuple):
    """Identifies a socket that the server owns.

    The inode and addresses distinguish it from a later socket with the same descriptor. The inode alone would not: on
    macOS and the BSDs, it is 0 for every TCP socket.
    """

    descriptor: int
    inode: int
    address: Any
    peer: Any
    """`None` if it is not connected."""

    @classmethod
    def of(cls, sock: socket.SocketType) -> "ServerSocket | None":
        """Describes `sock`, or returns `None` if it is closed or has no address."""
        try:
            found = cls(sock.fileno(), os.fstat(sock.fileno()).st_ino, sock.getsockname(), _peer_of(sock))
        except (OSError, ValueError):
            return None
        return found if found.place else None

    @property
    def place(self) -> Place | None:
        return place_of(self.address)

    @property
    def host(self) -> str | None:
        """`None` for a Unix socket."""
        return self.address[0] if isinstance(self.address, tuple) else None

    @property
    def closed(self) -> bool:
        try:
            with _borrowed(self.descriptor) as sock:
                return ServerSocket.of(sock) != self
        except OSError:
            return True

    def cut(self) -> None:
        """Makes the server's next write fail, so that it drops what it has buffered and closes the connection."""
        if not self.closed:
            with contextlib.suppress(OSError), _borrowed(self.descriptor) as sock:
                sock.shutdown(socket.SHUT_RDWR)


def place_of(address: Any) -> Place | None:
    """The port or Unix path in a socket's address, or in the `server` of a scope."""
    if isinstance(address, tuple | list):
        address = _port(address[1]) or address[0]
    return address or None


def ends_of(scope: Scope) -> Ends | None:
    """A request's TCP connection as its scope describes it, or `None` if the scope does not."""
    place, client = place_of(scope.get("server")), scope.get("client")
    return (place, (client[0], _port(client[1]))) if place and client else None


def listeners_at(place: Place, host: str | None) -> list[ServerSocket] | None:
    """The listening sockets at `place`, or `None` if this system cannot list the process's sockets.

    With a `host`, it leaves out those that listen on another, since they may belong to another server.
    """
    found, any_sockets = [], False
    for sock in _own_sockets():
        any_sockets = True
        if _listens(sock) and (listener := ServerSocket.of(sock)) and listener.place == place:
            found.append(listener)
    if host:
        found = [listener for listener in found if listener.host in (host, "0.0.0.0", "::")]
    return found if any_sockets else None


def connection_of(scope: Scope, receive: Receive, send: Send) -> ServerSocket | None:
    """The socket that a request came by.

    A server's `send` and `receive` are methods of an object that holds the transport, and a middleware's wrap those.
    So this follows the callables that each one holds. The scope's `client` would not do: behind a proxy it has been
    rewritten, and a Unix socket has none.
    """
    expected, queue, seen = place_of(scope.get("server")), deque[object]([send, receive]), set[int]()
    while queue and len(seen) < MAX_CALLABLES_SEARCHED:
        if id(function := queue.popleft()) in seen:
            continue
        seen.add(id(function))
        found = _socket_held_by(function.__self__) if isinstance(function, MethodType) else None
        # HTTP/3's socket has no peer, and serves every request. Some servers give no `server` on a Unix socket.
        if found and found.peer is not None and (found.place == expected if expected else not found.host):
            return found
        queue += filter(callable, _held_by(function))
    return None


def cut_by_address(connections: Collection[Ends]) -> None:
    """Shuts down connections that `connection_of` did not find. It scans every socket of the process."""
    for sock in _own_sockets():
        with contextlib.suppress(OSError):
            if (place_of(sock.getsockname()), sock.getpeername()[:2]) in connections:
                sock.shutdown(socket.SHUT_RDWR)


def _socket_held_by(owner: object) -> ServerSocket | None:
    attributes = getattr(owner, "__dict__", {})
    for name in ("transport", "writer"):
        if get_extra_info := getattr(attributes.get(name), "get_extra_info", None):
            with contextlib.suppress(AttributeError):  # a TLS transport that has closed
                return ServerSocket.of(get_extra_info("socket"))
    return None


def _held_by(function: object) -> Iterable[object]:
    """The objects that a method's owner, a partial or a closure refers to."""
    if isinstance(function, MethodType):
        return list(getattr(function.__self__, "__dict__", {}).values())
    if isinstance(function, partial):
        return [function.func, *function.args, *function.keywords.values()]
    held = []
    if isinstance(function, FunctionType):
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # the variable has no value yet
                held.append(cell.cell_contents)
    return held


def _own_sockets() -> Iterator[socket.SocketType]:
    """Yields every socket of this process. Each is usable only until the next is asked for."""
    try:
        descriptors = [int(name) for name in os.listdir("/dev/fd")]
    except OSError:
        return
    for descriptor in descriptors:
        with contextlib.suppress(OSError):  # it may have been closed since it was listed
            if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                with _borrowed(descriptor) as sock:
                    yield sock


@contextlib.contextmanager
def _borrowed(descriptor: int) -> Iterator[socket.SocketType]:
    """Wraps a descriptor as a socket, without closing it afterwards."""
    sock = socket.SocketType(type=_AS_IT_IS, fileno=descriptor)
    try:
        yield sock
    finally:
        sock.detach()


def _port(port: Any) -> int:
    """A port as a number, or 0 if it is none. Granian gives ports as text."""
    return int(port) if str(port).isdecimal() else 0


def _peer_of(sock: socket.SocketType) -> Any:
    try:
        return sock.getpeername()
    except OSError:
        return None


def _listens(sock: socket.SocketType) -> bool:
    try:
        return bool(sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))
    except OSError:  # macOS lacks that option. There, a listener is a stream with no peer.
        with contextlib.suppress(OSError):
            return _peer_of(sock) is None and sock.getsockopt(socket.SOL_SOCKET, socket.SO_TYPE) == socket.SOCK_STREAM
        return False
