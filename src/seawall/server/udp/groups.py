"""The multicast groups: one address for each topic that has such receivers."""

import secrets
from ipaddress import IPv4Network

from seawall.errors import Invalid, Overloaded
from seawall.server.udp.channel import Channel
from seawall.server.udp.paths import SocketPath, to_group
from seawall.wire.udp.seal import Seal


class Group:
    """One topic's multicast address, and the socket that sends to it."""

    def __init__(self, topic: bytes, address: str, path: SocketPath) -> None:
        self.topic, self.address, self.path = topic, address, path
        self.channel: Channel | None = None
        """Its stream, which exists only while it has members."""
        self.users = 0
        """How many members it has, plus the receivers that are still proving that they hear it."""


class Groups:
    """Gives each topic an address from `addresses`, for as long as it has multicast receivers."""

    def __init__(self, addresses: IPv4Network, port: int, interface: str, ttl: int) -> None:
        self.port, self.interface = port, interface
        self.by_topic: dict[bytes, Group] = {}
        self._addresses, self._ttl = addresses, ttl
        try:
            to_group(str(addresses[0]), port, interface, ttl).close()
        except OSError as error:
            raise Invalid(
                f"cannot send multicast from {interface}: {error.strerror}; "
                "multicast_interface must be the address of one of this machine's interfaces"
            ) from None

    def hold(self, topic: bytes) -> Group:
        """The topic's group, made if need be. Each call needs one of `let_go`."""
        if topic not in self.by_topic:
            address = self._free_address()
            sock = to_group(address, self.port, self.interface, self._ttl)
            self.by_topic[topic] = Group(topic, address, SocketPath(sock, Seal.new()))
        self.by_topic[topic].users += 1
        return self.by_topic[topic]

    def let_go(self, group: Group) -> None:
        group.users -= 1
        if not group.users:
            del self.by_topic[group.topic]
            group.path.socket.close()

    def _free_address(self) -> str:
        """Searches from a random address, so that nodes with the same settings seldom choose the same one."""
        count, taken = self._addresses.num_addresses, {group.address for group in self.by_topic.values()}
        if len(taken) >= count:
            raise Overloaded(f"each of the {count:,} addresses in multicast_groups has a topic", retry_after=5)
        start = secrets.randbelow(count)
        addresses = (str(self._addresses[(start + step) % count]) for step in range(count))
        return next(address for address in addresses if address not in taken)
