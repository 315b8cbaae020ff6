"""A cluster that `up --host` runs, through its life, under load from Seawall. Set CLUSTER_SHARDS for a larger one."""

import asyncio
import os

import pytest
import redis

from tests.chaos.workload import Workload
from tests.cluster.operator import ADDRESSES, counts, ready, rules_broken
from tests.support.waiting import wait_until

SHARDS = int(os.environ.get("CLUSTER_SHARDS", 5))
HOSTS = ",".join(f"{name}={ADDRESSES[name]}" for name in "abc")
FLAGS = "--hosts", HOSTS, "--shards", SHARDS, "--replicas", 1, "--max-memory", "256MB", "--reserve", "shard:0=c"


def assert_even(report, hosts):
    assert report["safe"] and not rules_broken(report), report["breaches"]
    assert report["reservations"] == [{"what": "slot:0", "host": "c"}]
    for what in ("primaries", "copies"):
        found = counts(report, what)
        assert "".join(found) == hosts and max(found.values()) - min(found.values()) <= 1, found
    assert all(
        len({copy["host"] for copy in shard["copies"]}) == len(shard["copies"]) == 2 for shard in report["shards"]
    )


def form(operator):
    hosts = {name: operator.up(name, *FLAGS) for name in "ab"}
    odd = operator.up("c", *FLAGS, "--shards", SHARDS + 1)
    wait_until(lambda: "c was not started with the same" in hosts["a"].err)
    assert len(operator.members("a")) == 1 and not hosts["a"].out
    odd.process.terminate()
    odd.ended()
    hosts["c"] = operator.up("c", *FLAGS)
    assert set(map(ready, hosts.values())) == {operator.url.replace("open%20sesame", "PASSWORD")}
    return hosts


def lose_a_host_and_balance(operator, hosts):
    operator.kill_host(hosts["a"])
    back = operator.up("a", *FLAGS)
    ready(back)
    assert "its primary, in place of" in operator.run("balance").out.decode()
    report = operator.status()
    assert counts(report, "primaries")["a"] == 0 and rules_broken(report) == {"majority", "even primaries"}
    operator.run("balance", "--apply")
    assert_even(operator.status(), "abc")


def add_a_host_and_drain_another(operator):
    ready(operator.up(f"d={ADDRESSES['d']}"))
    assert "[1/" in operator.run("add-host", f"{ADDRESSES['d']}:{operator.port}", "--apply").err
    assert_even(operator.status(), "abcd")
    interrupted = operator.start("drain", operator.url, "b", "--apply", "--measure", "0.3s")
    wait_until(lambda: "[1/" in interrupted.err or interrupted.process.poll() is not None)
    interrupted.process.terminate()
    assert "again to finish" in interrupted.ended(143).err
    operator.run("drain", "b", "--apply")
    assert_even(operator.status(), "acd")
    assert len(operator.members("b")) == 1


def change_the_number_of_shards(operator):
    for shards in (SHARDS + 1, SHARDS):
        operator.run("balance", "--shards", shards, "--apply")
        assert_even(report := operator.status(), "acd")
        assert len(report["shards"]) == shards and not any(counts(report, "idle").values())


@pytest.mark.timeout(300)
async def test_hosts_die_come_and_go_with_no_failed_request_and_no_lost_write(operator, start_node):
    hosts = await asyncio.to_thread(form, operator)
    assert_even(operator.status(), "abc")
    workload = Workload([start_node("--engine", operator.url) for _ in range(2)], pause=0.05)
    await workload.start()
    try:
        await asyncio.to_thread(lose_a_host_and_balance, operator, hosts)
        await asyncio.to_thread(add_a_host_and_drain_another, operator)
        await asyncio.to_thread(change_the_number_of_shards, operator)
        await workload.check()
    finally:
        await workload.close()
    assert "would stop all writes" in operator.run("balance", "--replicas", 0, status=1).err


def test_a_host_that_lost_its_folder_cannot_be_copied_by_the_replicas_that_knew_its_address(operator):
    ready(operator.up(f"a={ADDRESSES['a']}"))
    for command in (("PSYNC", "?", -1), ("SYNC",)):
        with pytest.raises(redis.exceptions.NoPermissionError):
            operator.call("a", 0, *command)
