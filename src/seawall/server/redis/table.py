"""Gathers the Redis commands that the modules beside this one declare, and finds a command by name."""

# mypyc: compile

from typing import Final

from seawall.server.redis import control, keys, pubsub, transactions
from seawall.server.redis.client import RedisClient
from seawall.server.redis.spec import Spec, Table
from seawall.server.resp.arguments import Refusal, text, wrong_arity
from seawall.wire import resp
from seawall.wire.resp.commands import Command

TABLE: Final[Table] = Table(control.TABLE, transactions.TABLE, keys.TABLE, pubsub.TABLE)


@TABLE.command("client|help", 2)
@TABLE.command("pubsub|help", 2)
def _help(client: RedisClient, command: Command) -> None:
    prefix = command[0].lower() + b"|"
    names = [name.removeprefix(prefix).upper() for name in _BY_NAME if name.startswith(prefix)]
    client.say(resp.encode([b"%b <subcommand> [<arg> ...]. Subcommands are:" % command[0].upper(), *names]))


_BY_NAME: Final = {spec.name.encode(): spec for spec in TABLE.specs}
COMMON: Final[dict[bytes, Spec]] = {
    name: spec for lower, spec in _BY_NAME.items() if b"|" not in lower for name in (lower, lower.upper())
}
"""The commands that have no subcommands, by their names as clients send them: in lower or upper case."""


def look_up(command: Command) -> Spec:
    """Returns the command's declaration. Raises `Refusal` if it is unknown or has the wrong number of arguments."""
    spec = COMMON.get(command[0]) or _look_up_in_any_case(command)
    if len(command) != spec.arity if spec.arity > 0 else len(command) < -spec.arity:
        raise wrong_arity(spec.name)
    return spec


def _look_up_in_any_case(command: Command) -> Spec:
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
    return spec
