"""A subscription's sockets: its own, and one in the multicast group."""

import contextlib
import ipaddress
import socket
from typing import Any

from seawall.base.limits import MIB

RECEIVE_BUFFER_BYTES = 8 * MIB
"""The system may grant less. Whatever overflows it has to be repaired."""


def own_socket(node: Any) -> socket.socket:
    """It is not connected, since a node with several addresses may answer from another."""
    return _open(socket.AF_INET6 if ":" in node[0] else socket.AF_INET)


def group_socket(group: str, port: int, local: str, nodes_interface: str) -> socket.socket:
    """Joins on the interface that leads to the node, or on the node's own if that is on this machine."""
    address = ipaddress.ip_address(local)
    interface = nodes_interface if address.is_loopback else local if address.version == 4 else "0.0.0.0"
    with contextlib.ExitStack() as undo:
        sock = undo.enter_context(_open(socket.AF_INET))
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.bind((group, port))
        membership = socket.inet_aton(group) + socket.inet_aton(interface)
        sock.setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, membership)
        undo.pop_all()
    return sock


def _open(family: int) -> socket.socket:
    sock = socket.socket(family, socket.SOCK_DGRAM)
    sock.setblocking(False)
    with contextlib.suppress(OSError):  # Linux lowers a size that is too large, and others refuse it
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, RECEIVE_BUFFER_BYTES)
    return sock
