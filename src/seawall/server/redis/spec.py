"""How a Redis command is declared."""

from collections.abc import Callable
from enum import Flag, auto
from typing import NamedTuple

from seawall.server.gateway import Plan
from seawall.server.redis.client import Handler
from seawall.server.resp.replies import Reply

Run = Callable[..., list[Plan[Reply]]]
"""Plans a run of pipelined commands that are all the same command, with no optional arguments.

It gets the client, and then one sequence for each argument: all the keys, all the values. If it returns no plans, the
commands are taken one by one.
"""


class Trait(Flag):
    """The ways in which a command is an exception to the usual rules on when commands run."""

    NONE = 0
    ALONE = auto()
    """It runs only once all earlier commands are answered. A handler needs this to use `wait_for`."""
    BEFORE_AUTH = auto()
    """It is allowed before the client has authenticated."""
    WHILE_SUBSCRIBED = auto()
    """It is allowed in RESP2's subscribed mode."""
    NOT_QUEUED = auto()
    """It runs at once, even after MULTI."""
    NOT_IN_MULTI = auto()
    """It is refused after MULTI."""


class Spec(NamedTuple):
    """Everything that the node knows about one Redis command."""

    name: str
    """In lower case. A subcommand follows its command after a bar, as in `client|id`."""
    arity: int
    """The number of words, with the name. As in Redis, a negative arity means at least that many."""
    handler: Handler
    traits: Trait
    run: Run | None


class Table(list[Spec]):
    """The commands that one module declares."""

    def command(
        self, name: str, arity: int, traits: Trait = Trait.NONE, run: Run | None = None
    ) -> Callable[[Handler], Handler]:
        """A decorator that declares its function as the handler of a command."""

        def declare(handler: Handler) -> Handler:
            self.append(Spec(name, arity, handler, traits, run))
            return handler

        return declare
