"""Makes clusters with valkey-cli, as an operator who does not use `seawall cluster up` would."""

import contextlib
import subprocess

import redis

from tests.cluster.operator import ADDRESSES, PASSWORD
from tests.support.acl import documented_user
from tests.support.processes import program
from tests.support.waiting import wait_until

A, B, C, D = ADDRESSES.values()
KEYS = {f"k{n}": str(n).encode() for n in range(2000)}


class ByHand:
    """The operator's commands log in with just the rights that docs/placement.md asks for."""

    def __init__(self, operator, stack):
        self.operator, self.port, self.processes, self._stack = operator, operator.port, {}, stack
        self._user = documented_user("placement.md", "sesame")
        operator.url = operator.url.replace(":open%20sesame@", f"{self._user[0]}:sesame@")

    def server(self, name, *flags):
        """Starts the host's next, and gives its address."""
        number = sum(key[0] == name for key in self.processes)
        (folder := self.operator.folder / f"{name}{number}").mkdir()
        command = [program("valkey-server", "redis-server"), "--port", self.port + number, "--dir", folder]
        command += ["--bind", ADDRESSES[name], "--bind-source-addr", ADDRESSES[name], "--cluster-enabled", "yes"]
        command += ["--requirepass", PASSWORD, "--masterauth", PASSWORD, "--repl-diskless-sync-delay", 0, "--save", ""]
        command += ["--cluster-node-timeout", 2000, "--repl-ping-replica-period", 1, "--user", *self._user, *flags]
        process = self.processes[name, number] = subprocess.Popen(map(str, command), stdout=subprocess.DEVNULL)
        self._stack.callback(lambda: (process.kill(), process.wait()))
        wait_until(lambda: self._answers(name, number))
        return f"{ADDRESSES[name]}:{self.port + number}"

    def make(self, *shards, flags=()):
        """Each shard is its hosts, the primary's first."""
        primaries = [self.server(hosts[0], *flags) for hosts in shards]
        created = self.cli("--cluster", "create", *primaries, "--cluster-yes")
        assert "All 16384 slots covered" in created, created
        for primary, hosts in zip(primaries, shards, strict=True):
            host, port = primary.split(":")
            for name in hosts[1:]:
                replica, id = self.server(name, *flags).split(":"), self.cli("-h", host, "-p", port, "CLUSTER", "MYID")
                self.cli("-h", replica[0], "-p", replica[1], "CLUSTER", "MEET", host, port)
                wait_until(
                    lambda r=replica, id=id: self.cli("-h", r[0], "-p", r[1], "CLUSTER", "REPLICATE", id) == "OK"
                )
        self.operator.run("balance", "--dev")  # which waits for them to settle
        wait_until(lambda: all(self._serves(*server) for server in self.processes))
        with self.client() as client, client.pipeline() as pipeline:
            for key, value in KEYS.items():
                pipeline.set(key, value)
            pipeline.execute()

    def mark(self, name, slot, state, other):
        """On a host's first server, naming another host's first."""
        self.operator.call(name, 0, "CLUSTER", "SETSLOT", slot, state, self.operator.call(other, 0, "CLUSTER", "MYID"))

    def half_move(self, slot, source, target):
        self.mark(target, slot, "IMPORTING", source)
        self.mark(source, slot, "MIGRATING", target)

    def deny(self, rule):
        """Takes a right from the operator's commands."""
        for server in self.processes:
            self.operator.call(*server, "ACL", "SETUSER", self._user[0], rule)

    def denials(self):
        return [entry for server in self.processes for entry in self.operator.call(*server, "ACL", "LOG")]

    def cli(self, *arguments):
        command = [program("valkey-cli", "redis-cli"), "-a", PASSWORD, "--no-auth-warning", *arguments]
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()

    def client(self):
        return redis.RedisCluster(A, self.port, password=PASSWORD)

    def has_all_keys(self):
        with self.client() as client:
            return client.mget_nonatomic(list(KEYS)) == list(KEYS.values())

    def _serves(self, name, number):
        """A primary that has just started refuses keys for two seconds, whatever the others think of it."""
        return b"cluster_state:ok" in self.operator.call(name, number, "CLUSTER", "INFO")

    def _answers(self, name, number):
        with contextlib.suppress(redis.ConnectionError):
            return self.operator.call(name, number, "PING")
