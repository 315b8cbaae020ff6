"""A subscription's sockets: its own, and one in the multicast group."""

import ipaddress
import socket
from typing import Any

from seawall.base.limits import MIB
from seawall.wire.udp.sockets import new_socket

RECEIVE_BUFFER_BYTES = 8 * MIB
"""The system may grant less. Whatever overflows it has to be repaired."""


def own_socket(node: Any) -> socket.socket:
    """The subscription's unicast socket. It is not connected, since a node may answer from another of its addresses."""
    family = socket.AF_INET6 if ":" in node[0] else socket.AF_INET
    with new_socket(family, socket.SO_RCVBUF, RECEIVE_BUFFER_BYTES) as sock:
        return sock


def group_socket(group: str, port: int, local: str, nodes_interface: str) -> socket.socket:
    """Joins on the interface that leads to the node, or on the node's own if that is on this machine."""
    address = ipaddress.ip_address(local)
    interface = nodes_interface if address.is_loopback else local if address.version == 4 else "0.0.0.0"
    with new_socket(socket.AF_INET, socket.SO_RCVBUF, RECEIVE_BUFFER_BYTES) as sock:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.bind((group, port))
        membership = socket.inet_aton(group) + socket.inet_aton(interface)
        sock.setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, membership)
    return sock
