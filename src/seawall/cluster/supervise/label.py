"""How a server that `seawall cluster up --host` runs says so, to whoever asks it.

The label is in the server's process title, which every version can be asked for, and which changes nothing else.
"""

import contextlib
import re
from typing import NamedTuple

from seawall.engine.valkey.net.connection import Connection, Refused

DIRECTIVE = "proc-title-template"

_LABEL = re.compile(r"seawall host=(\S+) zone=(\S*) first-port=(\d{1,5}) plan=(\w*) copies=(\d)")


class Label(NamedTuple):
    host: str
    zone: str
    first_port: int
    """The host keeps a spare server, outside the cluster, on the lowest port from this one that no member has."""
    plan: str
    """A digest of the new cluster that the host was told of, if it was."""
    copies: int
    """Of each of that cluster's shards, or 0."""

    def title(self) -> str:
        return "{title} {listen-addr} " + "seawall host={} zone={} first-port={} plan={} copies={}".format(*self)


async def read(connection: Connection) -> Label | None:
    with contextlib.suppress(Refused):
        title = (await connection.config(DIRECTIVE)).get(DIRECTIVE, "")
        if match := _LABEL.search(title):
            return Label(match[1], match[2], int(match[3]), match[4], int(match[5]))
    return None
