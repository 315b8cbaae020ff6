import secrets

import pytest

import seawall
from seawall.client.session import Session
from tests.support.cluster import ValkeyCluster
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


@pytest.fixture(scope="session")
def shared_cluster(tmp_path_factory):
    """For tests that do it no harm. Its timeout is long, so that a busy machine causes no failover."""
    with ValkeyCluster(tmp_path_factory.mktemp("cluster")) as cluster:
        for server in cluster.servers:
            server.call("CONFIG", "SET", "cluster-node-timeout", 15_000)
        yield cluster


@pytest.fixture(scope="session")
def shared_standalone(tmp_path_factory):
    with ValkeyProcess(tmp_path_factory.mktemp("primary")) as primary, primary.replica():
        yield primary


@pytest.fixture
def cluster_url(shared_cluster):
    """A new fabric on a cluster."""
    return f"{shared_cluster.url}?prefix={secrets.token_hex(4)}"


@pytest.fixture
def standalone_url(shared_standalone):
    """A new fabric on a standalone Valkey that has a replica."""
    return f"{shared_standalone.url}?prefix={secrets.token_hex(4)}"


@pytest.fixture
async def fabric():
    """A client of a private node."""
    async with seawall.connect("memory://") as fabric:
        yield fabric


@pytest.fixture
def sent(monkeypatch):
    """The names of the requests that this process's clients make."""
    names, request = [], Session.request

    def noted(session, name, *arguments, **options):
        names.append(name)
        return request(session, name, *arguments, **options)

    monkeypatch.setattr("seawall.client.relaxed.FIRST_WAIT", 30)  # or a busy machine would add a read
    monkeypatch.setattr(Session, "request", noted)
    return names
