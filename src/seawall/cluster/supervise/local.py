"""A whole cluster on this machine, from its folder to a clean stop."""

import contextlib
from collections.abc import AsyncIterator
from pathlib import Path
from typing import NamedTuple

from seawall.cluster.inspect import health
from seawall.cluster.supervise import forming, layout, stopping
from seawall.cluster.supervise.config import Config
from seawall.cluster.supervise.folder import Folder
from seawall.cluster.supervise.server import Server
from seawall.errors import Invalid

_LOADING_TIMEOUT_S = 600.0


class LocalCluster(NamedTuple):
    """A running local cluster: its first port, and its servers."""

    port: int
    servers: list[Server]


@contextlib.asynccontextmanager
async def running(path: Path, port: int | None, config: Config) -> AsyncIterator[LocalCluster]:
    """Forms a cluster in the folder, or brings back the one that is there. It is healthy when the block begins."""
    folder = Folder(path)
    with folder.held():
        if folder.host:
            raise Invalid(f"{folder} is one host's part of a cluster: use --host, or give another --data")
        if folder.port and port not in (None, folder.port):
            raise Invalid(
                f"the cluster in {folder} was formed with --port {folder.port}, and cannot move: leave it out"
            )
        port = folder.port or port or layout.PORT
        shards = [[Server(place, folder.of(place), config) for place in shard] for shard in layout.shards(port)]
        servers = [server for shard in shards for server in shard]
        layout.check_free(server.endpoint for server in servers)
        if folder.port:
            for server in servers:
                server.require_data()
        else:
            folder.begin_forming()
        try:
            for server in servers:
                server.start()
            if folder.port:
                await health.wait_for(health.unhealthy, servers, _LOADING_TIMEOUT_S)
            else:
                await forming.form(shards)
                folder.mark_formed(port)
            yield LocalCluster(port, servers)
        finally:
            await stopping.stop(servers)
