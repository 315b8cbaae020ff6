"""Stops servers in order. Replicas go first, so that none takes over; then each primary syncs its AOF and exits."""

import asyncio
import signal
from collections.abc import Awaitable, Callable, Sequence

from seawall.base.polling import Poll
from seawall.cluster.supervise.server import Server
from seawall.engine.valkey.net.connection import Refused
from seawall.errors import Error, StorageError

TIMEOUT_S = 30.0
_LOOK_EVERY_S = 0.05


async def stop(servers: Sequence[Server]) -> None:
    """Leaves no server running. Raises `StorageError` if a primary had to be killed."""
    try:
        for server in servers:
            server.signal(signal.SIGCONT)
        await asyncio.gather(*map(_stop_if_replica, servers))
        await asyncio.gather(*(_insist(_shut_down, server) for server in servers))
        if stuck := next((server for server in servers if server.running), None):
            raise StorageError(
                f"the server {stuck} did not stop in {TIMEOUT_S:g} s and was killed, so its last writes may be lost: "
                f"see {stuck.log}"
            )
    finally:
        for server in servers:
            server.kill()


async def _stop_if_replica(server: Server) -> None:
    try:
        if not server.running or (await server.info("replication"))["role"] == "master":
            return
    except Error:
        return
    await _insist(_terminate, server)
    server.kill()


async def _insist(ask: Callable[[Server], Awaitable[None]], server: Server) -> None:
    poll = Poll(_LOOK_EVERY_S, TIMEOUT_S)
    while server.running:
        await ask(server)
        if not await poll.again():
            return


async def _terminate(server: Server) -> None:
    server.signal(signal.SIGTERM)


async def _shut_down(server: Server) -> None:
    """Sends SHUTDOWN. Unlike the signal, it is refused while the AOF is incomplete, as just after a full sync."""
    try:
        await server.call("SHUTDOWN", "NOW")
    except Refused:
        pass
    except Error:  # it is exiting, or does not listen yet
        server.signal(signal.SIGTERM)
