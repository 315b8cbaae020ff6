"""Redis's commands about the connection and the server."""

from __future__ import annotations

import os
import time
from importlib.metadata import version
from typing import TYPE_CHECKING

from seawall.base.limits import DATABASES, MAX_LABEL_BYTES
from seawall.engine import contract as ops
from seawall.engine.room import Evictions
from seawall.errors import Denied
from seawall.server.resp import arguments
from seawall.server.resp.arguments import Refusal, syntax_error, text, wrong_arity
from seawall.wire import resp
from seawall.wire.resp.parser import Command
from seawall.wire.web import tickets

if TYPE_CHECKING:
    from seawall.server.redis.session import RedisSession

REDIS_VERSION = "7.2.4"
"""What clients are told, as Valkey tells them: they choose their commands by it."""

SEAWALL_VERSION = version("seawall")


def ping(session: RedisSession, command: Command) -> None:
    if len(command) > 2:
        raise wrong_arity("ping")
    if session.only_subscribing:
        session.say(resp.encode([b"pong", b"".join(command[1:])]))
    else:
        session.say(resp.bulk(command[1]) if len(command) > 1 else b"+PONG\r\n")


def echo(session: RedisSession, command: Command) -> None:
    session.say(resp.bulk(command[1]))


def auth(session: RedisSession, command: Command) -> None:
    if len(command) > 3:
        raise syntax_error()
    if len(command) == 2 and not session.port.access.needs_token:
        raise Refusal(
            "ERR AUTH <password> called without any password configured for the default user. "
            "Are you sure your configuration is correct?"
        )
    _log_in(session, command[1] if len(command) == 3 else b"default", command[-1])
    session.say(resp.OK)


def _log_in(session: RedisSession, user: bytes, token: bytes) -> None:
    """The user is `default`, or the token's name."""
    rights, cause = None, ""
    try:
        rights = session.port.access.identify(token)
    except Denied as error:
        session.node.meter.failed(error)
        cause = f" ({error})" if tickets.looks_like_one(token) else ""
    if not rights or user not in (b"default", rights.token.encode() or None):
        raise Refusal(f"WRONGPASS invalid username-password pair or user is disabled.{cause}")
    session.log_in(rights)


def hello(session: RedisSession, command: Command) -> None:
    protocol, name, login, options = session.version, session.name, None, command[2:]
    if len(command) > 1:
        protocol = arguments.integer(command[1], "Protocol version is not an integer or out of range")
        if protocol not in (2, 3):
            raise Refusal("NOPROTO unsupported protocol version")
    while options:
        if options[0].upper() == b"AUTH" and len(options) > 2:
            login, options = options[1:3], options[3:]
        elif options[0].upper() == b"SETNAME" and len(options) > 1:
            name, options = _client_name(options[1]), options[2:]
        else:
            raise Refusal(f"ERR Syntax error in HELLO option '{text(options[0])}'")
    if login:
        _log_in(session, *login)
    if not session.authenticated:
        raise Refusal(
            "NOAUTH HELLO must be called with the client already authenticated, otherwise the "
            "HELLO <proto> AUTH <user> <pass> option can be used to authenticate the client "
            "and select the RESP protocol version at the same time"
        )
    session.name = name
    session.use(protocol)
    about: resp.Value = {
        "server": "seawall",
        "version": REDIS_VERSION,
        "proto": protocol,
        "id": session.id,
        "mode": "standalone",
        "role": "master",
        "modules": [],
    }
    session.say(resp.encode(about, protocol))


def select(session: RedisSession, command: Command) -> None:
    db = arguments.integer(command[1])
    if db not in range(-(2**31), 2**31):
        raise Refusal("ERR value is out of range, value must between -2147483648 and 2147483647")
    if db not in range(DATABASES):
        raise Refusal("ERR DB index is out of range")
    session.db = db
    session.say(resp.OK)


def quit_(session: RedisSession, command: Command) -> None:
    session.connection.write(resp.OK)
    session.connection.finish("it quit")


def reset(session: RedisSession, command: Command) -> None:
    session.wait_for(_reset(session))


async def _reset(session: RedisSession) -> None:
    await session.unsubscribe_from_all("it reset its connection")
    session.reset()
    session.say(b"+RESET\r\n")


def client_id(session: RedisSession, command: Command) -> None:
    session.say(resp.integer(session.id))


def client_setname(session: RedisSession, command: Command) -> None:
    session.name = _client_name(command[2])
    session.say(resp.OK)


def client_getname(session: RedisSession, command: Command) -> None:
    session.say(resp.encode(session.name or None, session.version))


def client_setinfo(session: RedisSession, command: Command) -> None:
    if command[2].lower() not in (b"lib-name", b"lib-ver"):
        raise Refusal(f"ERR Unrecognized option '{text(command[2])}'")
    if not _is_one_word(command[3]):
        raise Refusal(f"ERR {text(command[2])} cannot contain spaces, newlines or special characters.")
    session.say(resp.OK)


def _client_name(name: bytes) -> bytes:
    if not _is_one_word(name):
        raise Refusal("ERR Client names cannot contain spaces, newlines or special characters.")
    if len(name) > MAX_LABEL_BYTES:
        raise Refusal(f"ERR a client's name may have {MAX_LABEL_BYTES} bytes")
    return name


def _is_one_word(value: bytes) -> bool:
    return not value.translate(None, bytes(range(ord("!"), ord("~") + 1)))


def info(session: RedisSession, command: Command) -> None:
    wanted, protocol = {section.lower() for section in command[1:]}, session.version

    def reply(*counts: int) -> bytes:
        everything = not wanted or wanted & {b"all", b"default", b"everything"}
        body = "\r\n".join(
            f"# {title}\r\n" + "".join(f"{name}:{value}\r\n" for name, value in fields.items())
            for title, fields in _sections(session, counts).items()
            if everything or title.lower().encode() in wanted
        ).encode()
        return b"=%d\r\ntxt:%b\r\n" % (len(body) + 4, body) if protocol == 3 else resp.bulk(body)

    # Clients ask as they connect, which must not wait for every shard of a shared engine.
    counted = (b"keyspace" in wanted or not session.node.engine.node) and session.rights.covers("read", b"*")
    session.read_all([ops.Count(db) for db in range(DATABASES) if counted], reply)


def _sections(session: RedisSession, counts: tuple[int, ...]) -> dict[str, dict[str, int | str]]:
    port, node = session.port, session.node
    engine = node.engine.describe()
    return {
        "Server": {
            "redis_version": REDIS_VERSION,
            "server_name": "seawall",
            "seawall_version": SEAWALL_VERSION,
            "redis_mode": "standalone",
            "process_id": os.getpid(),
            "tcp_port": port.number,
            "uptime_in_seconds": int(time.monotonic() - port.started),
        },
        "Clients": {"connected_clients": len(port.connections)},
        "Memory": {name: value for name, value in engine.items() if name not in Evictions.__struct_fields__},
        "Persistence": {"loading": 0},
        "Stats": {name: value for name, value in engine.items() if name in Evictions.__struct_fields__},
        "Replication": {"role": "master"},
        "Cluster": {"cluster_enabled": 0},
        "Feeds": {
            "feeds": len(node.following.feeds),
            "receivers": len(node.subscriptions),
            "receivers_cut_off": node.alerts.cut_offs,
            "feed_memory": node.hub.budget.used,
        },
        "Keyspace": {f"db{db}": f"keys={count}" for db, count in enumerate(counts) if count},
    }
