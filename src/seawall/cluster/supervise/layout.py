"""The addresses and ports on which a cluster's servers listen.

In a local cluster, each of three hosts has one copy of every shard, and one primary.
"""

import errno
import ipaddress
import socket
from collections import Counter
from collections.abc import Iterable, Sequence
from urllib.parse import quote

from seawall.base.names import shown
from seawall.cluster.supervise.config import BUS_OFFSET
from seawall.engine.valkey.net.address import Endpoint
from seawall.errors import Invalid

HOSTS = ("127.0.0.11", "127.0.0.12", "127.0.0.13")
SERVERS = len(HOSTS) ** 2
PORT = 7400
HIGHEST_PORT = 65536 - BUS_OFFSET - SERVERS


def shards(port: int, hosts: Sequence[str] = HOSTS) -> list[list[Endpoint]]:
    """Each shard's servers, the primary first, on consecutive ports from `port`."""
    count = len(hosts)
    return [
        [Endpoint(hosts[(shard + copy) % count], port + shard * count + copy) for copy in range(count)]
        for shard in range(count)
    ]


def url(port: int, hosts: Sequence[str] = HOSTS, password: str | None = None) -> str:
    """The local cluster's URL, which names one server on each host."""
    return url_of([shard[0] for shard in shards(port, hosts)], password)


def url_of(servers: Iterable[Endpoint], password: str | None) -> str:
    login = f":{quote(password, safe='')}@" if password else ""
    return f"valkey://{login}{','.join(map(str, servers))}"


def check_free(endpoints: Iterable[Endpoint]) -> None:
    """Raises `Invalid` unless servers could listen there, and on the ports of their bus."""
    for host, port in endpoints:
        for endpoint in (Endpoint(host, port), Endpoint(host, port + BUS_OFFSET)):
            with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                try:
                    probe.bind(endpoint)
                except OSError as error:
                    raise Invalid(_why_not(endpoint, error)) from None


def _why_not(endpoint: Endpoint, error: OSError) -> str:
    if error.errno == errno.EADDRNOTAVAIL:
        aliases = f"for host in {' '.join(HOSTS)}; do sudo ifconfig lo0 alias $host up; done"
        if not endpoint.host.startswith("127."):
            return f"{endpoint.host} is not an address of this machine: check --host, and that host's address"
        return f"this machine lacks the loopback address {endpoint.host}: on macOS, run `{aliases}`"
    if error.errno == errno.EADDRINUSE:
        return f"{endpoint} is in use: stop what listens there, or give a new cluster another --port"
    return f"cannot listen on {endpoint}: {error.strerror}; give a new cluster another --port"


def resolve(name: str) -> str:
    """The IP address of a host, preferring IPv4. A cluster's servers know each other only by IP address."""
    try:
        found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise Invalid(f"cannot find the address of {shown(name)} ({error}): write the host as NAME=ADDRESS") from None
    address = str(min(found, key=lambda each: each[0] != socket.AF_INET)[4][0])
    if ipaddress.ip_address(address).is_unspecified:
        raise Invalid(f"{shown(name)} is no address at which other hosts can reach this one")
    return address


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def check_reachable(addresses: dict[str, str]) -> None:
    """Raises `Invalid` unless these hosts, by name, can each reach the others."""
    local = [name for name, address in addresses.items() if is_loopback(address)]
    if 0 < len(local) < len(addresses):
        raise Invalid(f"the other hosts cannot reach {local[0]} at {addresses[local[0]]}: write it as NAME=ADDRESS")
    for address, count in Counter(addresses.values()).items():
        if count > 1:
            raise Invalid(f"{count} hosts have the address {address}")
