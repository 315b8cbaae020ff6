"""Starts the in-process node for `memory://`. This is the only place where the client imports the server."""

import socket
from typing import Protocol


class PrivateNode(Protocol):
    """What the client needs of an in-process node."""

    async def dial(self) -> socket.socket: ...

    async def close(self) -> None: ...


def start() -> PrivateNode:
    from seawall.server.private import PrivateNode

    return PrivateNode()
