import pytest

import seawall
from tests.support.processes import NodeProcess, ValkeyProcess


@pytest.fixture
def start_node(tmp_path):
    """Starts `seawall serve` with the given flags, `config=` (TOML text) and `env=`."""
    started = []

    def start(*flags, **options):
        started.append(NodeProcess(tmp_path / f"node{len(started)}", *flags, **options))
        return started[-1].start()

    yield start
    for node in started:
        node.kill()
    for node in started:
        assert "Traceback" not in node.log, node.log


@pytest.fixture
def node(start_node):
    return start_node()


@pytest.fixture
def valkey(tmp_path):
    server = ValkeyProcess(tmp_path)
    yield server
    server.kill()


@pytest.fixture
async def fabric():
    """A client of a private node."""
    async with seawall.connect("memory://") as fabric:
        yield fabric
