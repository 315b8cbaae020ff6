"""Clusters that were made with valkey-cli, and hold none of Seawall's data."""

import asyncio
import contextlib
import json
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis

from seawall.cluster import migration
from seawall.cluster.remote import Remote
from seawall.engine.valkey import address
from tests.cluster.operator import ADDRESSES, PASSWORD, counts, rules_broken
from tests.support.processes import program
from tests.support.waiting import wait_until

A, B, C, D = ADDRESSES.values()
KEYS = {f"k{n}": str(n).encode() for n in range(2000)}


class ByHand:
    def __init__(self, operator, stack):
        self.operator, self.port, self.processes, self._stack = operator, operator.port, {}, stack

    def server(self, name, *flags):
        """Starts the host's next, and gives its address."""
        number = sum(key[0] == name for key in self.processes)
        (folder := self.operator.folder / f"{name}{number}").mkdir()
        command = [program("valkey-server", "redis-server"), "--port", self.port + number, "--dir", folder]
        command += ["--bind", ADDRESSES[name], "--bind-source-addr", ADDRESSES[name], "--cluster-enabled", "yes"]
        command += ["--requirepass", PASSWORD, "--masterauth", PASSWORD, "--repl-diskless-sync-delay", 0, "--save", ""]
        command += ["--cluster-node-timeout", 2000, "--repl-ping-replica-period", 1, *flags]
        process = self.processes[name, number] = subprocess.Popen(map(str, command), stdout=subprocess.DEVNULL)
        self._stack.callback(lambda: (process.kill(), process.wait()))
        wait_until(lambda: self._answers(name, number))
        return f"{ADDRESSES[name]}:{self.port + number}"

    def make(self, *shards, flags=()):
        """Each shard is its hosts, the primary's first."""
        primaries = [self.server(hosts[0], *flags) for hosts in shards]
        self.cli("--cluster", "create", *primaries, "--cluster-yes")
        for primary, hosts in zip(primaries, shards, strict=True):
            host, port = primary.split(":")
            for name in hosts[1:]:
                replica, id = self.server(name, *flags).split(":"), self.cli("-h", host, "-p", port, "CLUSTER", "MYID")
                self.cli("-h", replica[0], "-p", replica[1], "CLUSTER", "MEET", host, port)
                wait_until(
                    lambda r=replica, id=id: self.cli("-h", r[0], "-p", r[1], "CLUSTER", "REPLICATE", id) == "OK"
                )
        self.operator.run("balance", "--dev")  # which waits for them to settle
        with self.client() as client, client.pipeline() as pipeline:
            for key, value in KEYS.items():
                pipeline.set(key, value)
            pipeline.execute()

    def cli(self, *arguments):
        command = [program("valkey-cli", "redis-cli"), "-a", PASSWORD, "--no-auth-warning", *arguments]
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()

    def client(self):
        return redis.RedisCluster(A, self.port, password=PASSWORD)

    def has_all_keys(self):
        with self.client() as client:
            return client.mget_nonatomic(list(KEYS)) == list(KEYS.values())

    def _answers(self, name, number):
        with contextlib.suppress(redis.ConnectionError):
            return self.operator.call(name, number, "PING")


@pytest.fixture
def by_hand(operator):
    with contextlib.ExitStack() as stack:
        yield ByHand(operator, stack)


def test_a_lopsided_one_is_repaired_by_one_run_at_a_time_with_the_servers_that_it_has(by_hand, operator):
    by_hand.make("aa", "bc", "bc")
    said = operator.run("status", status=3).out.decode()
    assert f"UNSAFE: Shard 0 has 2 copies on the host {A}." in said
    assert f"UNSAFE: The host {B} has 2 of the 3 primaries" in said
    assert "need 9 servers" in operator.run("balance", "--replicas", 2, status=1).err

    first = operator.start("balance", operator.url, "--apply")
    wait_until(
        lambda: all("seawall-placement" in str(operator.call(*at, "CLIENT", "LIST")) for at in by_hand.processes)
    )
    first.process.send_signal(signal.SIGSTOP)
    try:
        assert "another run" in operator.run("balance", "--apply", status=1).err
    finally:
        first.process.kill()
    operator.run("balance", "--apply")
    report = operator.status()
    assert not rules_broken(report) and set(counts(report, "primaries").values()) == {1} and by_hand.has_all_keys()
    assert operator.run("balance").out == b"There is nothing to move.\n"
    assert sum(shard["keys"] for shard in report["shards"]) == len(KEYS)


def test_applying_stores_reservations_and_fails_if_it_cannot_read_them_or_leaves_the_cluster_unsafe(by_hand, operator):
    by_hand.server("a")
    operator.call("a", 0, "CLUSTER", "ADDSLOTSRANGE", 0, 16383)
    assert b"UNSAFE: Shard 0 has no working replica" in operator.run("balance").out
    run = operator.run("balance", "--reserve", f"shard:0={A}", "--apply", status=3)
    assert b"UNSAFE: Shard 0 has no working replica" in run.out and "still unsafe" in run.err

    operator.run("balance", "--unreserve", "shard:0", "--reserve", f"key:k={A}", "--apply", status=3)
    assert json.loads(operator.call("a", 0, "GET", "seawall:reservations")) == [{"host": A, "key": "k"}]
    operator.call("a", 0, "ACL", "SETUSER", "default", "resetkeys")
    assert "cannot read the cluster's reservations" in operator.run("balance", "--apply", status=1).err
    assert "without any stored reservations" in operator.run("status", status=3).err


def test_it_waits_for_a_failover_finishes_a_half_moved_slot_and_reshards_key_by_key(by_hand, operator):
    by_hand.make("ab", "bc", "ca")
    for name, number in by_hand.processes:  # as on a server that has no atomic migration
        with contextlib.suppress(redis.ResponseError):
            operator.call(name, number, "ACL", "SETUSER", "default", "-cluster|getslotmigrations")
    source, target = (operator.call(name, 0, "CLUSTER", "MYID") for name in "ab")
    slot = next(s for key in KEYS if (s := redis.crc.key_slot(key.encode())) < 5000)
    operator.call("b", 0, "CLUSTER", "SETSLOT", slot, "IMPORTING", source)
    operator.call("a", 0, "CLUSTER", "SETSLOT", slot, "MIGRATING", target)
    stale = next(s for key in KEYS if (s := redis.crc.key_slot(key.encode())) > 11_000)
    operator.call("a", 0, "CLUSTER", "SETSLOT", stale, "IMPORTING", target)  # which does not own it
    by_hand.processes["c", 0].send_signal(signal.SIGSTOP)

    run = operator.start("balance", operator.url, "--apply", "--measure", "0.1s")
    wait_until(lambda: operator.call("a", 1, "INFO")["role"] == "master")
    by_hand.processes["c", 0].send_signal(signal.SIGCONT)
    assert run.process.wait(100) == 0 and f"Finishing the move of slot {slot}" in run.err, run.err

    added = [by_hand.server(name) for name in "dd"]
    operator.run("add-host", *added, "--shards", 4, "--apply")
    report = operator.status()
    assert not rules_broken(report) and set(counts(report, "copies").values()) == {2} and by_hand.has_all_keys()
    assert all(400 < shard["keys"] < 600 for shard in report["shards"])


def test_marking_a_slot_outlasts_a_replica_that_stalls(by_hand, operator):
    primary, _ = by_hand.server("a"), by_hand.server("b")
    id = operator.call("a", 0, "CLUSTER", "MYID")
    operator.call("a", 0, "CLUSTER", "ADDSLOTSRANGE", 0, 16383)
    operator.call("b", 0, "CLUSTER", "MEET", *primary.split(":"))
    wait_until(lambda: by_hand.cli("-h", B, "-p", str(by_hand.port), "CLUSTER", "REPLICATE", id) == "OK")
    wait_until(lambda: "'online'" in str(operator.call("a", 0, "INFO", "replication")))
    wait_until(lambda: operator.call("a", 0, "CLUSTER", "REPLICAS", id))
    remote = Remote(address.Endpoint(A, by_hand.port), address.parse(operator.url))
    by_hand.processes["b", 0].send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor(1) as pool:
        marking = pool.submit(asyncio.run, migration.mark(remote, 0, "STABLE"))
        wait_until(lambda: "errorstat_NOREPLICAS" in operator.call("a", 0, "INFO", "errorstats") or marking.done())
        assert not marking.done()
        by_hand.processes["b", 0].send_signal(signal.SIGCONT)
        marking.result()


@pytest.mark.parametrize("same_shard", [False, True])
def test_two_hot_keys_on_one_host_end_on_two_and_the_busiest_hosts_load_falls(by_hand, operator, same_shard):
    by_hand.make(*["ab", "bc", "ca"] * (1 if same_shard else 2), flags=["--cluster-slot-stats-enabled", "yes"])
    done = threading.Event()

    def keep_reading():
        with by_hand.client() as client:
            while not done.is_set():
                for key in hot:
                    client.eval("#!lua\nfor i = 1, 2000 do redis.call('GET', KEYS[1]) end", 1, key)

    def hosts_of(keys):
        with by_hand.client() as client:
            return {key: client.get_node_from_key(key) for key in keys}

    on_a = [(node.port, key) for key, node in hosts_of(KEYS).items() if node.host == A]
    hot = [key for _, key in on_a[:2]] if same_shard else list(dict(on_a).values())
    reader = ThreadPoolExecutor().submit(keep_reading)
    try:
        before = operator.status("--measure", "1s")
        assert "load" in {breach["rule"] for breach in before["breaches"]}, before
        steps = operator.run("balance", "--apply", "--measure", "1s").out.decode()
        after = operator.status("--measure", "1s")
    finally:
        done.set()
        reader.result()
    assert ("Move slot " in steps) == same_shard and len({node.host for node in hosts_of(hot).values()}) == 2, steps
    shares = [max(loads := counts(report, "load").values()) / sum(loads) for report in (before, after)]
    assert shares[1] < 0.8 * shares[0] and not rules_broken(after) and by_hand.has_all_keys()


def test_no_copy_is_removed_for_one_that_dies_as_it_syncs_and_one_that_cannot_sync_can_be_drained(by_hand, operator):
    by_hand.make("ab", "bc", "ca")
    run = operator.start("add-host", operator.url, by_hand.server("d", "--masterauth", "wrong"), "--apply")
    wait_until(lambda: operator.call("d", 0, "INFO")["role"] == "slave")
    by_hand.processes["d", 0].kill()
    assert run.process.wait(100) == 1 and "went down as it copied" in run.err, run.err
    assert all(shard["replicas"] for shard in operator.status()["shards"])

    by_hand.server("d", "--masterauth", "wrong")
    operator.call("d", 1, "CLUSTER", "MEET", A, by_hand.port)
    id = operator.call("a", 0, "CLUSTER", "MYID").decode()
    wait_until(lambda: by_hand.cli("-h", D, "-p", str(by_hand.port + 1), "CLUSTER", "REPLICATE", id) == "OK")
    operator.run("drain", D, "--apply")
    assert list(counts(report := operator.status(), "copies").values()) == [2, 2, 2] and not rules_broken(report)
