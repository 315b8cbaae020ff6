"""The Redis commands that a node knows."""

from __future__ import annotations

from collections.abc import Callable
from enum import Flag, auto
from typing import TYPE_CHECKING, NamedTuple

from seawall.server.native import session as native_session
from seawall.server.redis import control, keys, pubsub
from seawall.server.resp.arguments import Refusal, text, wrong_arity
from seawall.wire import resp
from seawall.wire.resp.parser import Command

if TYPE_CHECKING:
    from seawall.server.redis.session import RedisSession


class Trait(Flag):
    NONE = 0
    ALONE = auto()
    """It runs only once all earlier commands are answered."""
    BEFORE_AUTH = auto()
    WHILE_SUBSCRIBED = auto()
    NOT_QUEUED = auto()
    """It runs at once, even after MULTI."""
    NOT_IN_MULTI = auto()


class Spec(NamedTuple):
    name: str
    arity: int
    """How many words it has, or if negative the fewest."""
    handler: Callable[[RedisSession, Command], None]
    traits: Trait = Trait.NONE


def _help(session: RedisSession, command: Command) -> None:
    prefix = command[0].lower() + b"|"
    names = [name.removeprefix(prefix).upper() for name in _BY_NAME if name.startswith(prefix)]
    session.say(resp.encode([b"%b <subcommand> [<arg> ...]. Subcommands are:" % command[0].upper(), *names]))


_SUBSCRIBING = Trait.ALONE | Trait.WHILE_SUBSCRIBED | Trait.NOT_IN_MULTI
_ENDING = Trait.ALONE | Trait.BEFORE_AUTH | Trait.WHILE_SUBSCRIBED | Trait.NOT_QUEUED

SPECS = [
    Spec("hello", -1, control.hello, Trait.ALONE | Trait.BEFORE_AUTH | Trait.NOT_IN_MULTI),
    Spec("auth", -2, control.auth, Trait.BEFORE_AUTH),
    Spec("ping", -1, control.ping, Trait.WHILE_SUBSCRIBED),
    Spec("echo", 2, control.echo),
    Spec("info", -1, control.info),
    Spec("quit", -1, control.quit_, _ENDING),
    Spec("reset", 1, control.reset, _ENDING),
    Spec("select", 2, control.select),
    Spec("client|id", 2, control.client_id),
    Spec("client|setname", 3, control.client_setname),
    Spec("client|getname", 2, control.client_getname),
    Spec("client|setinfo", 4, control.client_setinfo),
    Spec("client|help", 2, _help),
    Spec("multi", 1, lambda session, _: session.multi(), Trait.NOT_IN_MULTI),
    Spec("exec", 1, lambda session, _: session.exec(), Trait.NOT_QUEUED),
    Spec("discard", 1, lambda session, _: session.discard(), Trait.NOT_QUEUED),
    Spec("get", 2, keys.get),
    Spec("set", -3, keys.set_),
    Spec("setnx", 3, keys.setnx),
    Spec("setex", 4, keys.setex),
    Spec("psetex", 4, keys.setex),
    Spec("getdel", 2, keys.getdel),
    Spec("mget", -2, keys.mget),
    Spec("mset", -3, keys.mset),
    Spec("del", -2, keys.delete),
    Spec("unlink", -2, keys.delete),
    Spec("exists", -2, keys.exists),
    Spec("type", 2, keys.type_),
    Spec("incr", 2, keys.increment),
    Spec("decr", 2, keys.increment),
    Spec("incrby", 3, keys.increment),
    Spec("decrby", 3, keys.increment),
    Spec("expire", -3, keys.expire),
    Spec("pexpire", -3, keys.expire),
    Spec("persist", 2, keys.persist),
    Spec("ttl", 2, keys.ttl_),
    Spec("pttl", 2, keys.ttl_),
    Spec("keys", 2, keys.keys, Trait.ALONE),
    Spec("scan", -2, keys.scan),
    Spec("dbsize", 1, keys.dbsize),
    Spec("flushdb", -1, keys.flush),
    Spec("flushall", -1, keys.flush),
    Spec("publish", 3, pubsub.publish),
    Spec("subscribe", -2, pubsub.subscribe, _SUBSCRIBING),
    Spec("unsubscribe", -1, pubsub.unsubscribe, _SUBSCRIBING),
    Spec("psubscribe", -2, pubsub.psubscribe, _SUBSCRIBING),
    Spec("punsubscribe", -1, pubsub.punsubscribe, _SUBSCRIBING),
    Spec("pubsub|channels", -2, pubsub.channels, Trait.ALONE),
    Spec("pubsub|numsub", -2, pubsub.numsub),
    Spec("pubsub|numpat", 2, pubsub.numpat),
    Spec("pubsub|help", 2, _help),
    Spec("sw.hello", 5, native_session.hello, Trait.ALONE | Trait.NOT_IN_MULTI),
]
_BY_NAME = {spec.name.encode(): spec for spec in SPECS}

RUNS: dict[bytes, tuple[int, Callable[..., bool]]] = {
    b"GET": (2, keys.get_run),
    b"SET": (3, keys.set_run),
    b"PUBLISH": (3, pubsub.publish_run),
}
"""For the hottest commands: their length, and what takes a run of them, by column, as one operation, or declines it."""
RUNS |= {name.lower(): run for name, run in RUNS.items()}


def look_up(command: Command) -> Spec:
    name = command[0].lower()
    if name in (b"client", b"pubsub"):
        if len(command) < 2:
            raise wrong_arity(name.decode())
        spec = _BY_NAME.get(b"%b|%b" % (name, command[1].lower()))
        if spec is None:
            raise Refusal(f"ERR unknown subcommand '{text(command[1])}'. Try {name.upper().decode()} HELP.")
    elif (spec := _BY_NAME.get(name)) is None or "|" in spec.name:
        start = "".join(f"'{text(argument)}' " for argument in command[1:9])
        raise Refusal(f"ERR unknown command '{text(command[0])}', with args beginning with: {start}")
    if len(command) != spec.arity if spec.arity > 0 else len(command) < -spec.arity:
        raise wrong_arity(spec.name)
    return spec
