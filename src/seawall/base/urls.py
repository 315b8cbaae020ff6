"""Splits `SCHEME://[LOGIN@]HOST[:PORT][,HOST[:PORT]...][/PATH][?OPTIONS]`. `urlsplit` cannot take several hosts."""

from typing import NamedTuple
from urllib.parse import parse_qsl, urlsplit

from seawall.errors import Invalid


class Url(NamedTuple):
    """The parts of a URL, unchecked. A missing part is empty. Only the options are percent-decoded."""

    scheme: str
    login: str
    hosts: list[str]
    path: str
    options: dict[str, str]


def split(url: str, raw_login: bool = False) -> Url:
    """Splits a URL into its parts.

    With `raw_login`, the login may hold an unescaped `?`. Without it, the options may hold an unescaped `@`.
    """
    scheme, _, rest = url.strip().partition("://")
    login, _, _ = (rest if raw_login else rest.partition("?")[0]).rpartition("@")
    rest, _, query = rest.removeprefix(f"{login}@").partition("?")
    hosts, _, path = rest.partition("/")
    return Url(scheme, login, hosts.split(","), path, dict(parse_qsl(query, keep_blank_values=True)))


def host_and_port(text: str, default_port: int, complaint: str) -> tuple[str, int]:
    """Parses `HOST[:PORT]`, where an IPv6 host is in brackets. Raises `Invalid(complaint)` if either part is bad."""
    try:
        parts = urlsplit(f"//{text.strip()}")
        if parts.hostname and parts.hostname.encode("idna"):
            return parts.hostname, parts.port or default_port
    except ValueError:
        pass
    raise Invalid(complaint)


def join(host: str, port: int) -> str:
    """The reverse of `host_and_port`."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
