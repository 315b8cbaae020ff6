"""An address as the name of a caller."""

from ipaddress import IPv6Address


def caller_at(host: str) -> str:
    """One subscriber has a whole /64 of IPv6, so that counts as one caller."""
    if ":" not in host:
        return host
    try:
        address = IPv6Address(host)
    except ValueError:
        return host
    return str(address.ipv4_mapped or f"{IPv6Address(int(address) >> 64 << 64)}/64")
