"""The IP addresses of a cluster's hosts."""

import ipaddress
import socket
from collections import Counter

from seawall.base.names import shown
from seawall.errors import Invalid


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
