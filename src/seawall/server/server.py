"""Builds a node from its settings, listens for it, and shuts it down in order."""

import asyncio
import errno
import os
import socket
import ssl

from seawall.engine.contract import Engine
from seawall.errors import Invalid
from seawall.feeds.terms import Thresholds
from seawall.node.node import Node
from seawall.node.rules import Rules
from seawall.server.resp.connection import Connection
from seawall.server.resp.port import Port
from seawall.server.resp.session import RedisSession
from seawall.server.settings import Settings
from seawall.server.webhook import Webhook

BACKLOG = 65_535  # the system may allow fewer
DRAIN_SECONDS = 3.0


class Server:
    def __init__(self, settings: Settings, engine: Engine, tls: ssl.SSLContext | None = None) -> None:
        self._settings, self._tls = settings, tls
        thresholds = Thresholds(
            seconds=settings.slow_after,
            send_seconds=settings.slow_send,
            events=settings.slow_events,
            size=settings.slow_bytes,
        )
        self.node = Node(engine, Rules(settings.rules, thresholds), settings.feed_memory, settings.durable_expiry)
        self.port = Port(self.node, settings.token)
        self._listener: asyncio.Server | None = None
        self._webhook = Webhook(settings.alert_webhook) if settings.alert_webhook else None
        if self._webhook:
            self.node.alerts.listeners.append(self._webhook.post)

    async def listen(self) -> str:
        """Returns the URL at which clients reach the node."""
        host, number, shared = self._settings.host, self._settings.port, self._settings.workers > 1
        try:
            self._listener = await asyncio.get_running_loop().create_server(
                self._connection, host, number, backlog=BACKLOG, ssl=self._tls, reuse_port=shared, start_serving=False
            )
        except OSError as error:
            raise cannot_listen(self._settings, error) from None
        self.port.number = self._listener.sockets[0].getsockname()[1]
        where = f"{f'[{host}]' if ':' in host else host}:{self.port.number}"
        self.node.peers.address = f"{socket.gethostname()}:{self.port.number}" if host in ("0.0.0.0", "::") else where
        await self.node.peers.join()
        await self._listener.start_serving()
        return f"{'seawalls' if self._tls else 'seawall'}://{where}"

    async def adopt(self, sock: socket.socket) -> None:
        """Serves a socket that is already connected."""
        await asyncio.get_running_loop().connect_accepted_socket(self._connection, sock)

    async def close(self) -> None:
        """Takes no more requests, answers those it has taken, and makes the data safe.

        Raises `StorageError` if the data folder could not be left in order.
        """
        if self._listener:
            self._listener.close()
        self.port.stopping = True
        if self.port.connections:
            await self.node.drain(self.port.drained, DRAIN_SECONDS)
        await self.port.close()
        try:
            await self.node.close()
        finally:
            if self._webhook:
                await self._webhook.close()

    def _connection(self) -> Connection:
        return Connection(self.port, RedisSession)


def cannot_listen(settings: Settings, error: OSError) -> Invalid:
    advice = ": stop what is using it, or choose another with --port" if error.errno == errno.EADDRINUSE else ""
    cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
    return Invalid(f"cannot listen on {settings.host} port {settings.port}: {cause}{advice}")


def tls_context(settings: Settings) -> ssl.SSLContext | None:
    if not settings.tls_cert:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
    except OSError as error:
        files = " and ".join(str(path) for path in (settings.tls_cert, settings.tls_key) if path)
        raise Invalid(f"cannot load a PEM certificate and its unencrypted key from {files}: {error}") from None
    return context
