"""Keeps two runs from changing one cluster at once.

A run holds a named connection to every server, and looks in CLIENT LIST for another run's name. This stores nothing,
survives failovers, and ends with the process. A run that is frozen for `DEAD_AFTER_S` loses its claim, so each run
checks again before every step.
"""

import asyncio
import contextlib
import re
import secrets
import socket
import time
from collections.abc import Sequence
from typing import Any

from seawall.base.polling import Poll
from seawall.cluster.remote import ACL_ADVICE, Remote, for_each
from seawall.engine.valkey.net.connection import Connection, Refused, pack
from seawall.errors import Denied, Overloaded, Unavailable

BEAT_EVERY_S, DEAD_AFTER_S = 2.0, 30
GIVE_WAY_SECONDS = 3.0

_CLAIM = re.compile(rb" name=(seawall-placement/\S+) .*?\bidle=(\d+)")


class Lock:
    """One run's claim on a cluster. Its name starts with the time, so that names sort by when their runs began."""

    def __init__(self) -> None:
        here = re.sub(r"[^\w.-]", "_", socket.gethostname(), flags=re.ASCII)
        self._name = f"seawall-placement/{time.time_ns():020}/{secrets.token_hex(4)}/{here}"
        self._connections: dict[str, Connection] = {}
        self._timer = asyncio.get_running_loop().call_later(BEAT_EVERY_S, self._beat)

    async def hold(self, servers: Sequence[Remote]) -> None:
        """Claims the servers, or raises `Overloaded` if another run has them.

        Of two runs that start together, the later gives up, and the earlier waits for it to do so.
        """
        await for_each(self._claim, servers)
        poll = Poll(0.1, GIVE_WAY_SECONDS)
        while rivals := set().union(*await for_each(self._rivals, self._connections.values())):
            if (first := min(rivals)) < self._name or not await poll.again():
                where = first.rpartition("/")[2]
                raise Overloaded(f"another run, on {where}, is changing this cluster: wait for it to end", 10)

    def close(self) -> None:
        self._timer.cancel()
        for connection in self._connections.values():
            connection.close()

    async def _claim(self, server: Remote) -> None:
        if str(server) not in self._connections or self._connections[str(server)].cause:
            with contextlib.suppress(Unavailable):  # a server that is down is no use to another run either
                self._connections[str(server)] = connection = await server.connect()
                await _call(connection, "CLIENT", "SETNAME", self._name)

    async def _rivals(self, connection: Connection) -> set[str]:
        try:
            claims = _CLAIM.findall(await _call(connection, "CLIENT", "LIST", "TYPE", "normal"))
        except Unavailable:
            connection.close()
            return set()
        return {name.decode() for name, idle in claims if int(idle) < DEAD_AFTER_S} - {self._name}

    def _beat(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(BEAT_EVERY_S, self._beat)
        for connection in self._connections.values():
            if not connection.silence:
                connection.send([pack(("PING",))], lambda replies: None)


async def _call(connection: Connection, *command: str) -> Any:
    """Raises `Denied` if the server refuses. Unlike a server that is down, it could hide another run's claim."""
    try:
        return await connection.call(*command)
    except Refused as refusal:
        raise Denied(f"cannot keep other runs out, as {refusal}; {ACL_ADVICE}") from None
