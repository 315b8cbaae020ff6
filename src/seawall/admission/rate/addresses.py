"""Turns an IP address into the key by which its caller is rate limited."""

from ipaddress import IPv6Address


def caller_at(host: str) -> str:
    """The key for a host. An IPv6 address counts by its /64, since one subscriber has all of that."""
    if ":" not in host:
        return host
    try:
        address = IPv6Address(host)
    except ValueError:
        return host
    return str(address.ipv4_mapped or f"{IPv6Address(int(address) >> 64 << 64)}/64")
