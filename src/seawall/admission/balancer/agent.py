"""The protocol of HAProxy's agent check: it connects, and is told one line."""

import asyncio
from typing import cast


class OneLine(asyncio.Protocol):
    """Writes one line to whoever connects, and closes the connection."""

    def __init__(self, line: bytes) -> None:
        self._line = line

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        cast(asyncio.Transport, transport).write(self._line)
        transport.close()
