"""Who a request is from. `X-Forwarded-For` is believed only as far back as trusted proxies wrote it."""

from collections.abc import Iterable
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

from seawall.admission.rate.addresses import caller_at
from seawall.asgi.types import Scope, header
from seawall.base.names import shown
from seawall.errors import Invalid

MAX_HOPS = 16


class Callers:
    """The gate's default `key`: it names a request's caller by IP address."""

    def __init__(self, trusted_proxies: str | Iterable[str]) -> None:
        names = trusted_proxies.split(",") if isinstance(trusted_proxies, str) else trusted_proxies
        entries = [str(name).strip() for name in names]
        self._unix = "unix" in entries
        self._networks = []
        for entry in entries:
            try:
                self._networks += [] if entry == "unix" else [ip_network(entry, strict=False)]
            except ValueError:
                raise Invalid(
                    f"trusted_proxies: {shown(entry)} is not an address, a network such as 10.0.0.0/8, or unix"
                ) from None

    def __call__(self, scope: Scope) -> str:
        host: str = client[0] if (client := scope.get("client")) else ""
        if (self._networks and self._trusts(_address(host))) or (self._unix and not host):
            for hop in reversed(header(scope, b"x-forwarded-for").rsplit(b",", MAX_HOPS)[-MAX_HOPS:]):
                if not (address := _address(hop[:100].decode("latin-1").strip())):
                    break
                host = str(address)
                if not self._trusts(address):
                    break
        return caller_at(host)

    def _trusts(self, address: IPv4Address | IPv6Address | None) -> bool:
        return address is not None and any(address in network for network in self._networks)


def _address(text: str) -> IPv4Address | IPv6Address | None:
    """Parses an IP address, without the port that some proxies add. Returns `None` if it is not one."""
    if text.startswith("["):
        text = text[1:].partition("]")[0]
    elif text.count(":") == 1:
        text = text.partition(":")[0]
    try:
        address = ip_address(text)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address
