import pytest

from seawall.cluster.placement.model import SLOTS
from seawall.engine.valkey.net.address import parse
from seawall.errors import Unavailable
from tests.support.cluster import ValkeyCluster

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    # With so long a timeout, no stall of the machine moves a primary.
    with ValkeyCluster(tmp_path_factory.mktemp("cluster"), node_timeout=5, password='a "b" @c') as formed:
        yield formed


def test_each_host_has_one_primary_and_a_copy_of_every_shard(cluster):
    primaries = [cluster.primary_of(slot) for slot in (0, SLOTS // 2, SLOTS - 1)]
    assert tuple(primary.host for primary in primaries) == cluster.hosts
    for primary in primaries:
        assert sorted(copy.host for copy in [primary, *cluster.replicas_of(primary)]) == list(cluster.hosts)


def test_every_server_tells_clients_of_every_slot_and_copy(cluster):
    for server in cluster.servers:
        spans = server.call("CLUSTER", "SLOTS")
        assert sum(last - first + 1 for first, last, *_ in spans) == SLOTS
        listed = {(copy[0].decode(), copy[1]) for span in spans for copy in span[2:]}
        assert listed == {other.endpoint for other in cluster.servers}


def test_a_replica_connects_from_its_own_address(cluster):
    primary = cluster.primary_of(0)
    clients = primary.call("CLIENT", "LIST", "TYPE", "replica").decode()
    for replica in cluster.replicas_of(primary):
        assert f" addr={replica.host}:" in clients


def test_servers_log_every_write_and_evict_nothing(cluster):
    for server in cluster.servers:
        info = server.info()
        assert (info["aof_enabled"], info["maxmemory_policy"]) == ("1", "noeviction")
        assert int(info["maxmemory"]) * len(cluster.servers) <= int(info["total_system_memory"]) / 2


def test_the_url_names_each_host_and_holds_the_password(cluster):
    address = parse(cluster.url)
    assert tuple(seed.host for seed in address.seeds) == cluster.hosts
    assert address.password == 'a "b" @c'


def test_a_server_that_cannot_start_is_reported_with_its_last_words(tmp_path):
    with pytest.raises(Unavailable, match=r"exited with status 1, and .*server.log ends with .*Bad directive"):
        ValkeyCluster(tmp_path, config={"no-such-directive": 1})
