"""A node's settings, defined once. A flag wins over its `SEAWALL_*` variable, and that over the TOML file."""

# ruff: noqa: RUF009  (`_setting` makes a dataclass field, not a shared default)

import contextlib
import difflib
import ipaddress
import os
import re
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, get_args

from seawall.admission.rates import Rate, parse_rate
from seawall.engine.valkey import address
from seawall.errors import Invalid
from seawall.events import Policy
from seawall.node.rules import Kind, Rule
from seawall.server.access import DEFAULT_TOKEN, Right, Token
from seawall.wire import glob
from seawall.wire.limits import MIB
from seawall.wire.names import shown
from seawall.wire.quantities import parse_duration, parse_size
from seawall.wire.web_requests import checked_origin

Parser = Callable[[str], Any]
_ROUTERS_GROUPS = ipaddress.IPv4Network("224.0.0.0/23")


def _whole(low: int, high: int) -> Parser:
    def parse(text: str) -> int:
        digits = text.strip()
        if not (digits.isascii() and digits.isdigit() and len(digits) < 20 and low <= int(digits) <= high):
            raise Invalid(f"{shown(text)} is not a whole number from {low:,} to {high:,}")
        return int(digits)

    return parse


def _size(text: str) -> int:
    if not 1024 <= (size := parse_size(text)) < 1 << 60:
        raise Invalid(f"{shown(text)} is out of range: a size is at least 1KB, and needs its unit")
    return size


def _duration(text: str) -> float:
    if not 0.001 <= (duration := parse_duration(text)) <= 3650 * 86400:
        raise Invalid(f"{shown(text)} is out of range: a duration is from 1ms to 3650d")
    return duration


def _one_of(*choices: str) -> Parser:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise Invalid(f"{shown(text)} is not one of {', '.join(choices)}")
        return text.lower()

    return parse


def _text(text: str) -> str:
    if not text.strip():
        raise Invalid("it is empty: give it a value, or leave it out")
    return text


def _path(text: str) -> Path:
    if "\0" in text:
        raise Invalid("a path cannot hold a NUL character")
    try:
        return Path(_text(text)).expanduser()
    except RuntimeError:
        raise Invalid(f"{shown(text)} starts with the home folder of an unknown user") from None


def _host(text: str) -> str:
    with contextlib.suppress(UnicodeError):
        if b"\0" not in _text(text).encode("idna"):
            return text
    raise Invalid(f"{shown(text)} is not an address or a host name")


def _url(text: str) -> str:
    if not text.startswith(("http://", "https://")):
        raise Invalid("it must start with http:// or https://")
    return text


def _engine(text: str) -> str | None:
    if text.strip() == "embedded":
        return None
    address.parse(text)
    return text


def _glob(text: str) -> str:
    glob.matcher(text.encode())
    return text


def _list_of(parse: Parser) -> Parser:
    """In a flag or a variable, the items have commas between them."""
    return lambda text: tuple(parse(item.strip()) for item in text.split(",") if item.strip())


def _name(text: str) -> str:
    if not re.fullmatch(r"[\w.-]{1,64}", text, re.ASCII):
        raise Invalid(f"{shown(text)} is not up to 64 letters, digits, and any of _.-")
    return text


def _from_variable(name: str) -> str:
    if not os.environ.get(name, "").strip():
        raise Invalid(f"the variable {shown(name)} is not set")
    return os.environ[name]


def _groups(text: str) -> ipaddress.IPv4Network:
    with contextlib.suppress(ValueError):
        if (network := ipaddress.IPv4Network(text.strip())).is_multicast and not network.overlaps(_ROUTERS_GROUPS):
            return network
    raise Invalid(
        f"{shown(text)} is not a range of IPv4 multicast addresses that are free to use, like 239.255.73.0/24"
    )


def _interface(text: str) -> str:
    with contextlib.suppress(ValueError):
        if not ((found := ipaddress.IPv4Address(text.strip())).is_unspecified or found.is_multicast):
            return str(found)
    raise Invalid(f"{shown(text)} is not the IPv4 address of one interface, like 10.0.0.5")


def _per_second(text: str) -> int:
    return _size(text.strip().removesuffix("/s"))


def _flag(text: str) -> bool:
    return bool(_one_of("true", "false")(text) == "true")


def _setting(default: Any, parse: Parser, metavar: str, help: str, secret: bool = False) -> Any:
    return field(default=default, repr=not secret, metadata={"parse": parse, "metavar": metavar, "help": help})


@dataclass(frozen=True, kw_only=True)
class Settings:
    host: str = _setting("127.0.0.1", _host, "ADDRESS", "The address to listen on. Any but loopback needs a token.")
    port: int = _setting(7379, _whole(0, 65535), "PORT", "The port for RESP; 0 takes any free one.")
    http_port: int | None = _setting(
        None, _whole(0, 65535), "PORT", "The port for HTTP; by default the next after that."
    )
    agent_port: int | None = _setting(None, _whole(1, 65535), "PORT", "A port for HAProxy's agent check.")
    data: Path = _setting(Path("seawall-data"), _path, "DIR", "The data folder.")
    engine: str | None = _setting(
        None,
        _engine,
        "URL",
        "valkey://HOST:PORT, to share a fabric with other nodes; by default embedded.",
        secret=True,
    )
    copies: int | None = _setting(
        None, _whole(1, 9), "N", "How many Valkey servers must have a write. A new fabric stores it; by default 2."
    )
    workers: int = _setting(1, _whole(1, 256), "N", "Processes behind the one port. More than one needs --engine.")
    token: str | None = _setting(
        None, _text, "TEXT", "A secret that gives every right. With it, callers need one.", secret=True
    )
    allowed_origins: tuple[str, ...] = _setting(
        (), _list_of(checked_origin), "ORIGINS", "Other sites whose pages may use the node, like https://example.com."
    )
    tls_cert: Path | None = _setting(None, _path, "FILE", "A PEM certificate chain. With it, the ports take only TLS.")
    tls_key: Path | None = _setting(None, _path, "FILE", "Its private key, unless that is in the same file.")
    max_connections: int | None = _setting(
        None, _whole(1, 2**20), "N", "Past this, connections are refused; by default nearly the limit on open files."
    )
    address_rate: Rate | None = _setting(None, parse_rate, "RATE", "Requests allowed from each address, like 1000/s.")
    token_rate: Rate | None = _setting(None, parse_rate, "RATE", "Requests allowed from all who share a token.")
    max_memory: int | None = _setting(
        None, _size, "SIZE", "Memory for maps and topic names, past which writes are refused; by default half of all."
    )
    feed_memory: int = _setting(64 * MIB, _size, "SIZE", "The memory budget that all feeds share.")
    history_age: float | None = _setting(
        None, _duration, "TIME", "How long a topic keeps messages, and is kept when idle; by default 1h."
    )
    history_bytes: int | None = _setting(None, _size, "SIZE", "The most history that a topic keeps; by default 256MB.")
    spool_age: float | None = _setting(
        None, _duration, "TIME", "How long events are kept for a receiver that lags; by default 1h."
    )
    log_bytes: int | None = _setting(
        None, _size, "SIZE", "The cap on all history and spools; by default 4GB, and at most a quarter of the room."
    )
    durable_expiry: float = _setting(
        7 * 86400, _duration, "TIME", "How long messages wait for an absent durable receiver."
    )
    slow_after: float = _setting(1, _duration, "TIME", "A receiver this far behind is slow.")
    slow_send: float = _setting(0.5, _duration, "TIME", "So is one whose sends take this long.")
    slow_events: int = _setting(1_000_000, _whole(1, 10**15), "N", "So is one this many events behind.")
    slow_bytes: int = _setting(64 * MIB, _size, "SIZE", "So is one this many bytes behind.")
    udp_port: int | None = _setting(None, _whole(0, 65535), "PORT", "Turns on feeds by UDP; 0 takes any free port.")
    udp_rate: int = _setting(25 * MIB, _per_second, "SIZE", "The most sent in a second to one group or UDP receiver.")
    udp_mtu: int = _setting(1500, _whole(576, 9000), "BYTES", "The largest IP packet that the network carries whole.")
    repair_age: float = _setting(1, _duration, "TIME", "How long a lost datagram can be repaired, and is waited for.")
    repair_rate: int = _setting(16 * MIB, _per_second, "SIZE", "The most that all repairs may send in a second.")
    repair_memory: int = _setting(64 * MIB, _size, "SIZE", "Memory for the datagrams kept for repairs.")
    multicast_groups: ipaddress.IPv4Network | None = _setting(
        None, _groups, "RANGE", "Turns on multicast. Each topic gets one of these addresses, like 239.255.73.0/24."
    )
    multicast_interface: str | None = _setting(None, _interface, "ADDRESS", "The interface that multicast leaves by.")
    multicast_port: int = _setting(7390, _whole(1, 65535), "PORT", "The port that multicast is sent to.")
    multicast_ttl: int = _setting(1, _whole(0, 255), "N", "Multicast's time to live: 1 passes no router.")
    alert_webhook: str | None = _setting(None, _url, "URL", "Where to POST alerts about receivers.", secret=True)
    log_level: str = _setting("info", _one_of("debug", "info", "warning", "error"), "LEVEL", "How much to log.")
    log_format: str = _setting("text", _one_of("text", "json"), "FORMAT", "text, or json for an object on each line.")
    rules: tuple[Rule, ...] = ()
    tokens: tuple[Token, ...] = ()
    worker: int = 0
    """Which of the `workers` this is."""

    def __post_init__(self) -> None:
        names = [token.name for token in self.tokens] + [DEFAULT_TOKEN] * bool(self.token)
        if len(set(names)) < len(names) or len({self.token, *(each.secret for each in self.tokens)}) <= len(
            self.tokens
        ):
            raise Invalid(f"each token needs a name and a secret of its own; `token` is called {DEFAULT_TOKEN}")
        if "*" in self.allowed_origins and not names:
            raise Invalid("allowed_origins = * lets every site's pages in: set a token, or name the origins")
        if not names and not is_loopback(self.host):
            raise Invalid(f"listening on {shown(self.host)} lets other machines in: set a token (SEAWALL_TOKEN)")
        if self.token_rate and not names:
            raise Invalid("token_rate is set without a token: give one, or use address_rate")
        if (
            len(set(chosen := [port for port in self.ports.values() if port])) < len(chosen)
            or self.ports["http_port"] > 65535
        ):
            raise Invalid("port, http_port and agent_port must differ; http_port is by default the next after port")
        if self.tls_key and not self.tls_cert:
            raise Invalid("tls_key is set without tls_cert: give both")
        if self.workers > 1 and not self.engine:
            raise Invalid(
                "the embedded engine holds its data in one process, so it cannot have several workers: "
                "run on Valkey, with --engine valkey://HOST:PORT"
            )
        if self.copies and not self.engine:
            raise Invalid("copies is for Valkey, and the embedded engine keeps one: leave it out, or add --engine")
        self._check_datagrams()

    def _check_datagrams(self) -> None:
        if bool(self.multicast_groups) != bool(self.multicast_interface):
            raise Invalid("multicast needs both multicast_groups and multicast_interface")
        if self.multicast_groups and self.udp_port is None:
            raise Invalid("multicast needs udp_port too, where receivers ask for repairs")
        if self.multicast_interface and is_loopback(self.host) and not is_loopback(self.multicast_interface):
            raise Invalid("the node listens only on loopback, so its multicast would leave the machine for nobody")
        taken = range(self.udp_port, self.udp_port + self.workers) if self.udp_port else range(0)
        if taken.stop > 65536 or (self.multicast_groups and self.multicast_port in taken):
            raise Invalid("each worker takes the next port from udp_port on: none may be multicast_port, or past 65535")

    @property
    def ports(self) -> dict[str, int]:
        """Those to listen on, by the names of their settings."""
        http_port = self.port and self.port + 1 if self.http_port is None else self.http_port
        return {"port": self.port, "http_port": http_port} | (
            {"agent_port": self.agent_port} if self.agent_port else {}
        )

    @property
    def valkey(self) -> address.Address:
        return address.parse(self.engine or "")


FLAGS = {setting.name: setting for setting in fields(Settings) if setting.metadata}

_PARSERS: dict[str, Parser] = {name: setting.metadata["parse"] for name, setting in FLAGS.items()}
_RULE_PARSERS: dict[str, Parser] = {
    "feed": _glob,
    "name": _glob,
    "role": _glob,
    "token": _glob,
    "kind": _one_of(*get_args(Kind)),
    "on_slow": _one_of(*get_args(Policy)),
    "max_lag": _whole(1, 10**15),
    "max_age": _duration,
    "allow_block": _flag,
    "allow_durable": _flag,
    "allow_multicast": _flag,
} | {name: parse for name, parse in _PARSERS.items() if name.startswith("slow_")}
_TOKEN_PARSERS: dict[str, Parser] = {"name": _name, "secret": _text, "secret_from": _from_variable}
_TOKEN_PARSERS |= dict.fromkeys(get_args(Right), lambda text: (_glob(text),))
_LISTS = ("allowed_origins", *get_args(Right))


def load(flags: Mapping[str, str | None], config: Path | None, environment: Mapping[str, str] = os.environ) -> Settings:
    values = _read_file(config) if config else {}
    for name, parse in _PARSERS.items():
        variable = f"SEAWALL_{name.upper()}"
        if (text := flags.get(name)) is not None:
            values[name] = _parsed(parse, text, f"--{name.replace('_', '-')}")
        elif variable in environment:
            values[name] = _parsed(parse, environment[variable], variable)
    return Settings(**values)


def _read_file(path: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise Invalid(f"cannot read the settings file {path}: {error.strerror}") from None
    except (UnicodeError, tomllib.TOMLDecodeError, RecursionError) as error:
        raise Invalid(f"{path} is not TOML in UTF-8: {error}") from None
    rules, tokens = table.pop("rules", []), table.pop("tokens", [])
    for what, tables in (("rule", rules), ("token", tokens)):
        if not isinstance(tables, list) or not all(isinstance(each, dict) for each in tables):
            raise Invalid(f"{path}: start each {what} with the line [[{what}s]]")
    values = _read_table(table, _PARSERS, str(path))
    values = {name: path.parent / value if isinstance(value, Path) else value for name, value in values.items()}
    rules = [Rule(**_read_table(rule, _RULE_PARSERS, f"{path}, rule {n}")) for n, rule in enumerate(rules, 1)]
    tokens = [_token(token, f"{path}, token {n}") for n, token in enumerate(tokens, 1)]
    return values | {"rules": tuple(rules), "tokens": tuple(tokens)}


def _token(table: dict[str, Any], where: str) -> Token:
    values = _read_table(table, _TOKEN_PARSERS, where)
    secrets = [values.pop(key) for key in ("secret", "secret_from") if key in values]
    if "name" not in values or len(secrets) != 1:
        raise Invalid(f"{where}: it needs a name, and either a secret or secret_from, the name of a variable")
    return Token(secret=secrets[0], **values)


def _read_table(table: dict[str, Any], parsers: dict[str, Parser], where: str) -> dict[str, Any]:
    values = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if name not in parsers:
            close = difflib.get_close_matches(name.lower(), parsers, 1)
            hint = f"did you mean {close[0]}?" if close else f"the settings are {', '.join(parsers)}"
            if name in _PARSERS:
                hint = "move it above the first [[rules]] or [[tokens]]"
            raise Invalid(f"{where}: {shown(key)} is not a setting here: {hint}")
        if name in values:
            raise Invalid(f"{where}: {name} is set twice")
        if name in _LISTS and isinstance(value, list) and all(isinstance(item, str) for item in value):
            values[name] = tuple(each for item in value for each in _parsed(parsers[name], item, f"{where}: {name}"))
            continue
        if not isinstance(value, str | int | float) or (
            name in ("token", "secret", *_LISTS) and not isinstance(value, str)
        ):
            raise Invalid(f"{where}: {name} takes one value, with text in quotes")
        values[name] = _parsed(parsers[name], str(value), f"{where}: {name}")
    return values


def _parsed(parse: Parser, text: str, where: str) -> Any:
    try:
        return parse(text)
    except Invalid as error:
        raise Invalid(f"{where}: {error}") from None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
