"""A run with --apply checks its work, and fails where it cannot do it."""

import asyncio

import pytest
import redis

from seawall import Denied
from seawall.cluster import topology
from seawall.cluster.remote import ACL_RULES
from seawall.cluster.supervise.founding import Founding
from tests.cluster.by_hand import A, B, C
from tests.cluster.operator import PASSWORD
from tests.support.acl import documented_user
from tests.support.waiting import wait_until

LOW_SLOT, HIGH_SLOT = redis.crc.key_slot(b"k2"), redis.crc.key_slot(b"k1")


def test_a_run_stops_if_a_slot_that_it_touched_has_lost_its_keys(by_hand, operator):
    by_hand.make("a", "b", "c")
    keys = ["k1", *(f"{{k1}}{number}" for number in range(99))]
    operator.call("c", 0, "MSET", *(word for key in keys for word in (key, 1)))
    by_hand.half_move(LOW_SLOT, "a", "b")
    by_hand.mark("a", HIGH_SLOT, "IMPORTING", "b")
    assert f"UNSAFE: Slot {HIGH_SLOT} has a stale mark" in operator.run("status", "--dev", status=3).out.decode()
    operator.call("b", 0, "CLIENT", "PAUSE", 100_000, "WRITE")
    run = operator.start("balance", operator.url, "--dev", "--apply", "--measure", "0.1s")
    wait_until(lambda: "Finishing the move" in run.err)
    operator.call("c", 0, "DEL", *keys)
    operator.call("b", 0, "CLIENT", "UNPAUSE")
    assert f"slot {HIGH_SLOT} had 100 keys before this step, and none after" in run.ended(1).err


def test_a_slot_that_is_moved_key_by_key_keeps_the_keys_of_every_database(by_hand, operator):
    by_hand.make("a", "b", "c", flags=["--cluster-databases", 2])
    with redis.Redis(A, by_hand.port, db=1, password=PASSWORD) as source:
        source.set("k2", "in the second database")
    by_hand.half_move(LOW_SLOT, "a", "b")
    operator.run("balance", "--dev", "--apply")
    with redis.Redis(B, by_hand.port, db=1, password=PASSWORD) as target:
        assert target.get("k2") == b"in the second database" and by_hand.has_all_keys()


def test_a_run_fails_if_it_ends_with_a_shard_whose_replica_cannot_be_elected(by_hand, operator):
    by_hand.make("ab", "bc", "ca")
    operator.call("c", 1, "CONFIG", "SET", "cluster-replica-no-failover", "yes")
    said = f"The replica {C}:{by_hand.port + 1} is no copy of shard 1, as it has cluster-replica-no-failover on"
    assert said in operator.run("balance", "--apply", status=3).err
    assert f"UNSAFE: {said}" in operator.run("status", status=3).out.decode()


@pytest.mark.parametrize("rule", ["-info", "-client|setname"])
def test_a_user_who_lacks_a_right_is_told_the_documented_rules(by_hand, operator, rule):
    by_hand.server("a")
    operator.call("a", 0, "CLUSTER", "ADDSLOTSRANGE", 0, 16383)
    by_hand.deny(rule)
    rules = " ".join(documented_user("placement.md", "")[3:])
    assert rules == ACL_RULES and f"`{rules}`" in operator.run("balance", "--apply", status=1).err


def test_a_new_cluster_whose_reservations_cannot_be_stored_is_an_error(by_hand, operator):
    requested = topology.load(None, f"a={A}", 1, 0, ["shard:0=a"], True, by_hand.port)
    founding = Founding(requested, PASSWORD)
    label = f"seawall host=a zone= first-port={by_hand.port} plan={founding.digest} copies=1"
    by_hand.server("a", "--proc-title-template", label, "--cluster-announce-ip", A)
    operator.call("a", 0, "ACL", "SETUSER", "default", "-set")
    with pytest.raises(Denied, match=r"(?s)cannot store the cluster's reservations.*balance URL --apply"):
        asyncio.run(founding.wait("a"))
