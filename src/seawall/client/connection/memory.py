"""`memory://`: the one place where the client knows of the server."""

import socket
from typing import Protocol


class PrivateNode(Protocol):
    async def dial(self) -> socket.socket: ...

    async def close(self) -> None: ...


def start() -> PrivateNode:
    from seawall.server.private import PrivateNode

    return PrivateNode()
