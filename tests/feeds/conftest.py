import contextlib
from typing import NamedTuple

import pytest

from seawall.node.node import Node
from tests.support.in_process import serving
from tests.support.processes import free_port


class Served(NamedTuple):
    node: Node
    port: int
    http_port: int

    @property
    def url(self):
        return f"seawall://127.0.0.1:{self.port}"


@pytest.fixture(params=["embedded", "valkey"])
def engine_url(request):
    return request.getfixturevalue("standalone_url") if request.param == "valkey" else None


@pytest.fixture
async def serve(tmp_path, engine_url):
    """Starts a node in the test's own loop, with these settings. Its engine's methods can be patched."""
    async with contextlib.AsyncExitStack() as stack:

        async def start(**settings):
            port, http_port = free_port(), free_port()
            server = await stack.enter_async_context(
                serving(tmp_path, engine_url, patchable=True, port=port, http_port=http_port, **settings)
            )
            return Served(server.node, port, http_port)

        yield start
