"""A LAN of network namespaces, for a process that is already in one of its own. Nothing sent on it can leave."""

import socket
import subprocess
from pathlib import Path
from typing import Self

from bench.machine import program

NODE = "10.73.0.1"
TOKEN = "on-a-private-lan"
DATAGRAM_FLAGS = [
    *("--host", "0.0.0.0", "--token", TOKEN, "--udp-port", "0"),
    *("--multicast-groups", "239.255.73.0/24", "--multicast-interface", NODE),
]


def isolated(*command: str) -> list[str]:
    """With no privileges this needs user namespaces, which most Linux systems allow."""
    return [program("unshare"), "--map-root-user", "--net", *command]


class Host:
    def __init__(self, prefix: list[str]) -> None:
        self.prefix = prefix
        """Put before a command, it runs that command on this host."""

    def ip(self, *commands: str) -> None:
        subprocess.run([*self.prefix, program("ip"), "-batch", "-"], input="\n".join(commands), text=True, check=True)

    def drop(self, match: str = "", percent: int = 100, own: bool = False) -> None:
        """From now on, loses that share of the packets which arrive and match an nftables expression; or none.

        Those that the host sends to itself are spared, unless `own`.
        """
        chance = f"numgen random mod 100 < {percent}" if percent < 100 else ""
        source = "" if own else 'iifname != "lo"'
        rule = f"{source} {match} {chance} counter drop;" if match else ""
        script = f"flush ruleset\ntable ip loss {{ chain in {{ type filter hook input priority 0; {rule} }}; }}"
        subprocess.run([*self.prefix, program("nft"), "-f", "-"], input=script, text=True, check=True)

    def dropped(self) -> int:
        rules = subprocess.check_output([*self.prefix, program("nft"), "list", "ruleset"], text=True)
        return int(rules.split("counter packets ")[1].split()[0])


class Lan:
    """This process's namespace is the switch, and a host at `NODE`."""

    def __init__(self) -> None:
        if any(name.startswith(("eth", "en", "wl")) for _, name in socket.if_nameindex()):
            raise RuntimeError("a Lan needs a network namespace of its own")
        self.here = Host([])
        self._holders: list[subprocess.Popen[bytes]] = []
        self.here.ip(
            "link set lo up",
            "link add switch type bridge mcast_snooping 0",
            f"address add {NODE}/24 dev switch",
            "link set switch up",
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for holder in self._holders:
            holder.communicate()

    @property
    def bytes_sent(self) -> int:
        """By the host at `NODE`, over any protocol, with all headers."""
        line = next(line for line in Path("/proc/net/dev").read_text().splitlines() if "switch:" in line)
        return int(line.split(":")[1].split()[8])

    def host(self) -> Host:
        command = [program("unshare"), "--net", "sh", "-c", "echo; exec cat"]  # it ends with this process's pipe
        self._holders.append(holder := subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        holder.stdout.readline()
        host, number = Host([program("nsenter"), f"--net=/proc/{holder.pid}/ns/net"]), len(self._holders)
        self.here.ip(
            f"link add port{number} type veth peer name lan netns {holder.pid}",
            f"link set port{number} master switch up",
        )
        host.ip("link set lo up", f"address add 10.73.0.{1 + number}/24 dev lan", "link set lan up")
        return host
