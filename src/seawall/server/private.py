"""The node behind `memory://`: in the client's own loop, with no port and no files."""

import socket

from seawall.base.limits import MIB
from seawall.engine.embedded import EmbeddedEngine
from seawall.node.subscriptions.rules import Rule
from seawall.server.config.settings import Settings
from seawall.server.engines import bounds_of
from seawall.server.server import Server


class PrivateNode:
    """A server with the embedded engine in memory, which its client reaches through socket pairs."""

    def __init__(self) -> None:
        settings = Settings(log_bytes=512 * MIB, rules=(Rule(allow_block=True),))
        self._server = Server(settings, EmbeddedEngine(None, bounds_of(settings)))

    async def dial(self) -> socket.socket:
        """Opens a connection to the node, and returns the client's end."""
        ours, theirs = socket.socketpair()
        await self._server.adopt(ours)
        return theirs

    async def close(self) -> None:
        await self._server.close()
