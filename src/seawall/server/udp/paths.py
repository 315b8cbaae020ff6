"""The node's datagram sockets.

Each receiver and each group has one of its own, so that a host which has vanished fills only its own buffer.
"""

import socket
from typing import Any

from seawall.base.limits import MIB
from seawall.wire.udp.seal import Seal
from seawall.wire.udp.sockets import new_socket

SEND_BUFFER_BYTES = MIB


class SocketPath:
    """Seals packets, and sends them on a connected socket."""

    __slots__ = ("seal", "socket")

    def __init__(self, sock: socket.socket, seal: Seal) -> None:
        self.socket, self.seal = sock, seal

    def send(self, packet: bytes) -> bool:
        try:
            self.socket.send(self.seal.close(packet))
        except BlockingIOError:
            return False
        except OSError:  # treated as a loss in the network, and repaired in the same way
            pass
        return True


def to_receiver(port: socket.socket, address: Any) -> socket.socket:
    """A socket connected to one receiver.

    It shares the node's port, so that firewalls treat its datagrams as replies.
    """
    with new_socket(port.family, socket.SO_SNDBUF, SEND_BUFFER_BYTES) as sock:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        if port.family == socket.AF_INET6:
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        sock.bind(port.getsockname())
        sock.connect(address)
    return sock


def to_group(group: str, port: int, interface: str, ttl: int) -> socket.socket:
    with new_socket(socket.AF_INET, socket.SO_SNDBUF, SEND_BUFFER_BYTES) as sock:
        sock.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_IF, socket.inet_aton(interface))
        sock.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_TTL, ttl)
        sock.bind((interface, 0))
        sock.connect((group, port))
    return sock
