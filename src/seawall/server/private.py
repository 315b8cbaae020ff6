"""The node behind `memory://`: in the client's own loop, with no port and no files."""

import socket

from seawall.node.rules import Rule
from seawall.server.server import Server
from seawall.server.settings import Settings
from seawall.wire.limits import MIB


class PrivateNode:
    def __init__(self) -> None:
        self._server = Server(Settings(log_bytes=512 * MIB, rules=(Rule(allow_block=True),)), on_disk=False)

    async def dial(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        await self._server.adopt(ours)
        return theirs

    async def close(self) -> None:
        await self._server.close()
