"""Where Valkey is: `valkey://[[USER]:PASSWORD@]HOST[:PORT][,HOST[:PORT]...][/DATABASE]`, or `valkeys://` for TLS."""

import ipaddress
import re
import ssl
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import unquote

from seawall.base import urls
from seawall.base.tls import client_context
from seawall.errors import Invalid

DEFAULT_PORT = 6379

_USES_TLS = {"valkey": False, "redis": False, "valkeys": True, "rediss": True}
_FORM = "write it like valkey://HOST:PORT or valkey://:PASSWORD@HOST:PORT, with valkeys:// for TLS"


class Endpoint(NamedTuple):
    """One server's host and port."""

    host: str
    port: int

    def __str__(self) -> str:
        return urls.join(self.host, self.port)


@dataclass(frozen=True)
class Address:
    """A parsed Valkey URL: the servers to try first, how to log in, and the fabric's options."""

    seeds: tuple[Endpoint, ...]
    user: str = "default"
    password: str | None = field(default=None, repr=False)
    tls: ssl.SSLContext | None = None
    db: int = 0
    prefix: str = "seawall"
    """What all of the fabric's keys and channels start with."""
    restarts_held: bool = False
    """The operator promises that a failed primary is kept down until a replica has replaced it."""
    always_syncs: bool = False
    """The operator promises that every server has `appendfsync always`. It is used only if CONFIG GET is denied."""

    def dialled(self, endpoint: Endpoint, hostname: str) -> Endpoint:
        """Where to connect to a cluster's server. With TLS it is the announced hostname, which the certificate has."""
        return Endpoint(hostname, endpoint.port) if hostname and self.tls else endpoint

    def __str__(self) -> str:
        return ",".join(map(str, self.seeds))


def parse(url: str) -> Address:
    """Raises `Invalid` for a bad URL. The error never quotes the URL, which may hold a password."""
    scheme, login, hosts, db, options = urls.split(url, raw_login=True)
    if scheme not in _USES_TLS:
        raise Invalid(f"the URL does not start with one of Valkey's schemes: {_FORM}")
    if not re.fullmatch(r"[0-9]{0,6}", db):
        raise Invalid("the URL's path must be the number of a database")
    prefix = options.pop("prefix", Address.prefix)
    if not re.fullmatch(r"[\w.:-]{1,64}", prefix, re.ASCII):
        raise Invalid("the URL's prefix may have up to 64 letters, digits, and any of _.:-")
    restarts_held, always_syncs = _flag(options, "restarts", "held"), _flag(options, "appendfsync", "always")
    if options.keys() - ({"ca", "cert", "key"} if _USES_TLS[scheme] else set()):
        raise Invalid("the URL's options are prefix, restarts, appendfsync and, after valkeys://, ca, cert and key")
    user, _, password = login.partition(":") if ":" in login else ("", "", login)
    return Address(
        seeds=tuple(map(parse_endpoint, hosts)),
        user=unquote(user) or Address.user,
        password=unquote(password) or None,
        tls=_tls_context(options) if _USES_TLS[scheme] else None,
        db=int(db or 0),
        prefix=prefix,
        restarts_held=restarts_held,
        always_syncs=always_syncs,
    )


def parse_endpoint(text: str, default_port: int = DEFAULT_PORT) -> Endpoint:
    return Endpoint(*urls.host_and_port(text, default_port, f"a host or port is missing or bad: {_FORM}"))


def is_ip_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def _flag(options: dict[str, str], name: str, only_value: str) -> bool:
    """Takes an option that has just one value out of `options`, and returns whether it was there."""
    if (value := options.pop(name, None)) not in (None, only_value):
        raise Invalid(f"the URL's option {name} has only one value: write {name}={only_value}, or leave it out")
    return value is not None


def _tls_context(files: dict[str, str]) -> ssl.SSLContext:
    try:
        context = client_context(files.get("ca"))
        if "cert" in files:
            context.load_cert_chain(files["cert"], files.get("key"), password="")
    except OSError as error:
        raise Invalid(f"cannot load {' and '.join(files.values())}: {error}") from None
    return context
