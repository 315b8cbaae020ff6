"""The node's UDP port. It receives hellos and NAKs, each sealed with a key that its subscription was given over TCP."""

import asyncio
import contextlib
import hmac
import logging
import secrets
import socket
from collections import Counter
from collections.abc import Callable
from typing import Any

from seawall.base.throttled_log import ThrottledLog
from seawall.errors import Denied, Overloaded, Unavailable
from seawall.server.config.settings import Settings
from seawall.server.net.listener import bind
from seawall.server.udp.channel import Channel, Shared
from seawall.server.udp.groups import Group, Groups
from seawall.server.udp.member import Member
from seawall.server.udp.paths import SocketPath, to_receiver
from seawall.server.udp.pump import Packer
from seawall.wire import resp
from seawall.wire.udp import packets
from seawall.wire.udp.alarm import LoopClock
from seawall.wire.udp.limits import Limits
from seawall.wire.udp.packets import COOKIE_BYTES, Hello, Nak
from seawall.wire.udp.seal import ID, SEAL_SIZE, Seal

MAX_HELLOS = 100

MAX_RECEIVERS = 4096
PROOF_SECONDS = 3.0
_IP_AND_UDP_BYTES = 48
_READ_AT_ONCE = 32
_LARGEST_BYTES = 1024


class Proof:
    """One receiver's progress in proving its own address and, for multicast, that it hears the group.

    It does so by echoing a cookie that was sent only there, so that a node cannot be made to flood a third party.
    """

    def __init__(self, needs_group: bool) -> None:
        self.hellos = 0
        self.has_address = False
        """Whether the receiver has shown that it hears what is sent to its own address."""
        self._secret = secrets.token_bytes(32)
        self._group_cookie = secrets.token_bytes(COOKIE_BYTES) if needs_group else packets.NO_COOKIE

    def challenges(self, hello: Hello, address: Any) -> tuple[bytes | None, bytes | None]:
        """The challenges to send to the address and to the group. Both are `None` once the proof is complete."""
        self.hellos += 1
        cookie = hmac.digest(self._secret, repr(address).encode(), "sha256")[:COOKIE_BYTES]
        self.has_address = hmac.compare_digest(hello.cookie, cookie)
        if not self.has_address:
            return packets.challenge(False, cookie), None
        if not hmac.compare_digest(hello.group_cookie, self._group_cookie):
            return None, packets.challenge(True, self._group_cookie)
        return None, None


class Guest:
    """A UDP receiver's key, proof and socket. It exists from `UdpPort.invite` to `UdpPort.dismiss`."""

    def __init__(self, group: Group | None) -> None:
        self.seal, self.group, self.proof = Seal.new(), group, Proof(needs_group=group is not None)
        self.proved = asyncio.Event()
        self.path: SocketPath | None = None
        self.joined: tuple[Channel, Member] | None = None


class UdpPort:
    """Sets up UDP receivers, and routes the datagrams that they send.

    Each receiver goes through `invite`, `wait_for_proof`, `admit` and `dismiss`, in that order.
    """

    def __init__(self, settings: Settings, counts: Counter[str], has_room: Callable[[], bool]) -> None:
        """Each worker binds a port of its own, since a shared port could give a datagram to the wrong worker."""
        assert settings.udp_port is not None
        self._loop, self._counts, self._has_room = asyncio.get_running_loop(), counts, has_room
        limits = Limits(settings.udp_rate, settings.repair_rate, settings.repair_age, settings.repair_memory, counts)
        self._shared = Shared(limits, Packer(settings.udp_mtu - _IP_AND_UDP_BYTES - SEAL_SIZE), LoopClock())
        self._guests: dict[bytes, Guest] = {}
        self._socket_failures = ThrottledLog(logging.getLogger("seawall"))
        self._groups = None
        if settings.multicast_groups and settings.multicast_interface:
            self._groups = Groups(
                settings.multicast_groups, settings.multicast_port, settings.multicast_interface, settings.multicast_ttl
            )
        number = settings.udp_port and settings.udp_port + settings.worker
        self._sockets = bind(settings.host, number, "udp_port", shared=False, kind=socket.SOCK_DGRAM)
        self.number: int = self._sockets[0].getsockname()[1]
        for sock in self._sockets:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)  # only now, so that a port in use is noticed
            sock.setblocking(False)
            self._loop.add_reader(sock.fileno(), self._read, sock)

    @property
    def sockets(self) -> int:
        return len(self._guests) + (len(self._groups.by_topic) if self._groups else 0)

    def invite(self, topic: bytes, multicast: bool) -> tuple[Guest, resp.Value]:
        """Makes a guest, and the details that its client needs to say hello.

        The caller must `dismiss` it in the end.
        """
        if multicast and not self._groups:
            raise Denied("this node sends no multicast: its settings need multicast_groups and multicast_interface")
        if len(self._guests) >= MAX_RECEIVERS or not self._has_room():
            raise Overloaded(f"the node has no room for more than its {len(self._guests):,} datagram receivers", 5)
        try:
            guest = Guest(self._groups.hold(topic) if multicast and self._groups else None)
        except OSError as error:
            raise Unavailable(f"the node cannot send to a multicast group: {error.strerror}") from None
        self._guests[guest.seal.id] = guest
        path: dict[str, resp.Value] = {"port": self.number, "id": guest.seal.id, "key": guest.seal.key}
        if guest.group and self._groups:
            path |= {"group": guest.group.address, "group_port": self._groups.port, "interface": self._groups.interface}
        return guest, path

    async def wait_for_proof(self, guest: Guest, timeout: float) -> None:
        """Waits for the guest to show that datagrams reach it.

        Raises `Unavailable`, with the likely cause, if none do.
        """
        timeout = min(timeout, PROOF_SECONDS)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(guest.proved.wait(), timeout)
            return
        if guest.group and guest.proof.has_address:
            cause = f"the network carried no multicast from the node to this receiver (group {guest.group.address})"
            advice = "check multicast_interface, multicast_ttl, switches and firewalls, or use transport='udp'"
        else:
            way = "from the node's UDP port {} to this receiver" if guest.proof.hellos else "to the node's UDP port {}"
            cause = f"no datagram got through {way.format(self.number)}"
            advice = "check firewalls, and connect to the node itself and not to a proxy, or use transport='tcp'"
        raise Unavailable(f"in {timeout:.2g} s, {cause}: {advice}")

    def admit(self, guest: Guest, member: Member) -> dict[str, resp.Value]:
        """Starts sending to a guest that has been proved. Returns the fields that the subscription's reply needs."""
        assert guest.path
        if group := guest.group:
            channel = group.channel = group.channel or Channel(member, group.path, True, self._shared)
        else:
            channel = Channel(member, guest.path, False, self._shared)
        guest.joined = channel, member
        return {
            "seq": channel.join(member, guest.path),
            "keys": [(seal.id, seal.key) for seal in channel.keys],
            "repair_age": round(self._shared.limits.repair_age * 1000),
        }

    def dismiss(self, guest: Guest) -> None:
        del self._guests[guest.seal.id]
        if guest.joined:
            channel, member = guest.joined
            channel.leave(member)
            if guest.group and not channel.members:
                guest.group.channel, guest.group.path.seal = None, Seal.new()
        if guest.group and self._groups:
            self._groups.let_go(guest.group)
        if guest.path:
            self._close(guest.path.socket)

    def close(self) -> None:
        while self._sockets:
            self._close(self._sockets.pop())

    def _close(self, sock: socket.socket) -> None:
        self._loop.remove_reader(sock.fileno())
        sock.close()

    def _read(self, sock: socket.socket) -> None:
        with contextlib.suppress(OSError):  # nothing more to read, or news of a datagram that could not be delivered
            for _ in range(_READ_AT_ONCE):
                self._heard(*sock.recvfrom(_LARGEST_BYTES), sock)

    def _heard(self, datagram: bytes, address: Any, sock: socket.socket) -> None:
        guest = self._guests.get(datagram[ID])
        opened = guest and guest.seal.open(datagram)
        packet = packets.parse(opened) if guest and opened and guest.seal.fresh else None
        if guest and isinstance(packet, Nak) and guest.joined:
            channel, member = guest.joined
            channel.asked(member, packet.ranges)
        elif guest and isinstance(packet, Hello):
            if not guest.path and guest.proof.hellos < MAX_HELLOS:
                try:
                    self._greet(guest, packet, address, sock)
                except OSError as error:  # the receiver repeats its hello, and gives up in the end
                    self._socket_failures.warning("cannot send datagrams to %s: %s", address[0], error.strerror)
        else:
            self._counts["rejected"] += 1

    def _greet(self, guest: Guest, hello: Hello, address: Any, sock: socket.socket) -> None:
        to_address, to_group = guest.proof.challenges(hello, address)
        if to_address:
            sock.sendto(guest.seal.close(to_address), address)
        elif to_group and guest.group:
            guest.group.path.socket.send(guest.seal.close(to_group))
        else:
            guest.path = SocketPath(own := to_receiver(sock, address), guest.seal)
            self._loop.add_reader(own.fileno(), self._read, own)
            guest.proved.set()
