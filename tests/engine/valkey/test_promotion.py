"""Only a replica that a failover could choose counts as a copy."""

import signal

import pytest

from seawall import Invalid, OutcomeUnknown
from seawall.engine import contract as ops
from seawall.engine.valkey.partitions import Partition, partition_of
from tests.support.cluster import ValkeyCluster
from tests.support.waiting import until

SET = ops.Set(0, [b"k"], [b"v"])


@pytest.mark.parametrize(("priority", "cause"), [(0, "replica-priority 0"), (200, "the same replica-priority")])
@pytest.mark.slow
async def test_a_write_that_only_a_replica_out_of_line_has_is_not_acknowledged(valkey, open_valkey, priority, cause):
    with valkey.replica() as heir, valkey.replica("--replica-priority", priority):
        engine = await open_valkey(valkey.url)
        assert isinstance(await engine.write(SET), int)
        heir.process.send_signal(signal.SIGSTOP)
        outcome = await engine.write(SET, timeout=1)
        assert isinstance(outcome, OutcomeUnknown) and cause in str(outcome)
        heir.process.send_signal(signal.SIGCONT)
        assert isinstance(await engine.write(SET), int)
        await engine.close()


@pytest.mark.slow
async def test_a_frozen_replica_that_is_no_copy_holds_up_no_write(valkey, open_valkey):
    with valkey.replica(), valkey.replica("--replica-priority", 0) as bystander:
        engine = await open_valkey(valkey.url)
        bystander.process.send_signal(signal.SIGSTOP)
        assert [await engine.write(ops.Increment(0, b"n", 1)) for _ in range(200)] == list(range(1, 201))
        await engine.close()


@pytest.mark.slow
async def test_a_new_fabric_is_refused_if_its_only_replica_is_never_promoted(valkey, open_valkey):
    with valkey.replica("--replica-priority", 0), pytest.raises(Invalid, match=r"need 2 copies.*replica-priority 0"):
        await open_valkey(valkey.url)


@pytest.mark.slow
async def test_a_replica_that_the_node_cannot_ask_counts_only_on_the_operators_word(valkey, open_valkey):
    valkey.call("ACL", "SETUSER", "app", "on", ">pw", "~*", "&*", "+@all")
    url = valkey.url.replace("://", "://app:pw@")
    with valkey.replica():
        with pytest.raises(Invalid, match="cannot ask whether it can be promoted"):
            await open_valkey(url)
        engine = await open_valkey(f"{url}?restarts=held")
        assert isinstance(await engine.write(SET), int)
        await engine.close()


async def test_a_clusters_replica_stops_counting_once_it_is_barred_from_failing_over(tmp_path, open_valkey):
    with ValkeyCluster(tmp_path) as cluster:
        cluster.configure("cluster-node-timeout", 15_000)  # so that a busy machine causes no failover
        engine = await open_valkey(cluster.url)
        heir, barred = cluster.replicas_of(cluster.primary_of(Partition(partition_of(b"k"), "seawall").slot))
        heir.freeze()
        assert isinstance(await engine.write(SET), int)
        barred.call("CONFIG", "SET", "cluster-replica-no-failover", "yes")

        async def is_held():
            return "cluster-replica-no-failover" in str(await engine.write(SET, timeout=0.5))

        await until(is_held)
        heir.thaw()
        assert isinstance(await engine.write(SET), int)
        await engine.close()
