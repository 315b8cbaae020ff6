"""A node that starts during a failover."""

import asyncio
import socket

from seawall.engine.valkey.net.address import Endpoint
from seawall.engine.valkey.routing.routes import Routes
from tests.support.waiting import TIMEOUT_S


async def test_a_node_starts_though_a_silent_primary_is_replaced_as_it_connects(
    standalone_url, open_valkey, monkeypatch
):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        owners, stale = Routes._owners, [Endpoint(*silent.getsockname())]  # noqa: SLF001

        async def stale_at_first(routes, asked):
            found = await owners(routes, asked)
            return [stale.pop()] * len(found) if stale else found

        monkeypatch.setattr(Routes, "_owners", stale_at_first)
        async with asyncio.timeout(TIMEOUT_S):
            engine = await open_valkey(standalone_url)
    assert not stale and [shard.trouble for shard in engine.engine.shards()] == [""]
