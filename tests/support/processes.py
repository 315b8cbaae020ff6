"""Real servers for tests, each in a process of its own that the test ends."""

import contextlib
import itertools
import os
import random
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import redis

from seawall.base import build
from tests.support.waiting import wait_until

SEAWALL = [sys.executable, "-m", "seawall"]


def environment(**extra):
    """This process's environment without the developer's own Seawall settings, but for the choice of build."""
    kept = [name for name in os.environ if not name.startswith("SEAWALL_") or name == build.SWITCH]
    return {name: os.environ[name] for name in kept} | extra


def program(*names):
    found = next(filter(None, map(shutil.which, names)), None)
    assert found, f"{' or '.join(names)} is not on PATH: run the tests with `make test`"
    return found


def _own_ports():
    """Below those that the system hands out, and apart from other workers', so one stays free across a restart."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 4
    ports = range(8000 + 1000 * worker, 9000 + 1000 * worker)
    return itertools.cycle(random.SystemRandom().sample(ports, len(ports)))


_ports = _own_ports()


def free_port():
    for port in itertools.islice(_ports, 1000):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise AssertionError("no port is free")


class NodeProcess:
    """`seawall serve` on a folder. It keeps its port and data across restarts."""

    def __init__(self, folder: Path, *flags, config=None, env=None):
        folder.mkdir(parents=True, exist_ok=True)
        self.data = folder / "data"
        self.flags = [str(flag) for flag in flags]
        self.port, self.http_port = free_port(), free_port()
        self.process = None
        self.killed = False
        self._log = folder / "node.log"
        self._env = environment(**(env or {}))
        if config is not None:
            (folder / "seawall.toml").write_text(config)
            self.flags += ["--config", str(folder / "seawall.toml")]

    @property
    def url(self):
        return f"seawall://127.0.0.1:{self.port}"

    @property
    def log(self):
        """What the node has printed since it was last started."""
        return self._log.read_text()

    @property
    def peak_mb(self):
        assert isinstance(self.process, subprocess.Popen), "a fork's memory reads low: use `start_node(fresh=True)`"
        return int(Path(f"/proc/{self.process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024

    def start(self, template=None):
        """As a fork of the template, if one is given."""
        arguments = ["serve", "--port", str(self.port), "--data", str(self.data)]
        arguments += ["--http-port", str(self.http_port), *self.flags]
        with self._log.open("w") as log:
            if template:
                self.process = template.fork(arguments, self._log, self._env)
            else:
                self.process = subprocess.Popen([*SEAWALL, *arguments], stdout=log, stderr=log, env=self._env)

        def listening():
            assert self.process.poll() is None, self.log
            return re.search(r"listening on \S+:(\d+)", self.log)

        self.port = int(wait_until(listening)[1])
        if not self._env.get(build.SWITCH) and build.COMPILED:
            assert "(uncompiled" not in self.log, "the tests are compiled, and this node is not"
        return self

    def stop(self):
        """SIGTERM. Returns the exit status."""
        self.process.send_signal(signal.SIGTERM)
        return self.process.wait(30)

    def kill(self):
        if self.process:
            self.killed = True
            self.process.kill()
            self.process.wait()


class ValkeyProcess:
    """A standalone Valkey, or Redis on a machine that has none. It keeps its port and folder across restarts.

    Only its test restarts it. So if `supervised`, it is started from a file like those of `seawall cluster up`, and a
    node does not ask for `appendfsync always`.
    """

    def __init__(self, folder: Path, *flags, supervised=True):
        folder.mkdir(parents=True, exist_ok=True)
        self.port, self.folder, self.flags = free_port(), folder, [str(flag) for flag in flags]
        self.supervised = supervised
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()

    @property
    def url(self):
        return f"valkey://127.0.0.1:{self.port}"

    def start(self):
        settings = self.folder / "valkey.conf"
        if self.supervised:
            settings = self.folder / "servers" / f"127.0.0.1-{self.port}" / "server.conf"
        settings.parent.mkdir(parents=True, exist_ok=True)
        settings.touch()
        command = [program("valkey-server", "redis-server"), settings, "--bind", "127.0.0.1", "--port", str(self.port)]
        command += ["--save", "", "--repl-diskless-sync-delay", "0", "--dir", self.folder, *self.flags]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        try:
            wait_until(self._accepts)
        except BaseException:
            self.kill()
            raise

    def call(self, *command):
        with redis.Redis("127.0.0.1", self.port, protocol=2) as client:
            return client.execute_command(*command)

    def replica(self, *flags):
        """Starts one, and waits until it takes writes."""
        count = self.call("INFO")["connected_slaves"] + 1
        flags = "--replicaof", "127.0.0.1", self.port, *flags
        replica = ValkeyProcess(self.folder / f"replica{count}", *flags, supervised=self.supervised)
        with redis.Redis("127.0.0.1", self.port, single_connection_client=True) as client:
            wait_until(lambda: client.set("probe", 1) and client.delete("probe") and client.wait(count, 50) >= count)
        return replica

    def _accepts(self):
        assert self.process.poll() is None, "Valkey did not start"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def kill(self):
        self.process.kill()
        self.process.wait()
