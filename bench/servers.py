"""Starts a node or a peer on loopback, on the server's core, and reads what it uses from /proc."""

import contextlib
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import trustme

from bench.machine import SERVER_CORE, compiled, program

LOOPBACK = "127.0.0.1"
START_SECONDS = 60
PLAIN_WRITES = "plain writes"

_VALKEYS = {
    "valkey": [],
    "valkey-aof": ["--appendonly", "yes"],
    "valkey-1mb-limit": ["--client-output-buffer-limit", "pubsub 1mb 0 0"],
    "valkey-no-limit": ["--client-output-buffer-limit", "pubsub 0 0 0"],
}


@dataclass(frozen=True)
class Server:
    port: int
    pid: int

    @property
    def url(self) -> str:
        return f"seawall://{LOOPBACK}:{self.port}"

    def peak_mb(self) -> float:
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) / 1024

    def cpu_seconds(self) -> float:
        threads = Path(f"/proc/{self.pid}/task").glob("*/schedstat")
        return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


@contextlib.contextmanager
def running(name: str, data: str | None = None, flags: Sequence[str] = (), tls: bool = False) -> Iterator[Server]:
    """Yields once the port accepts, and ends the server with `kill -9`."""
    port = free_port()
    with (
        tempfile.TemporaryDirectory(prefix="seawall-bench-") as fresh,
        started(
            [*_command(name, port, data or fresh), *flags, *(_tls(name, port, fresh) if tls else ())], port
        ) as server,
    ):
        yield server


@contextlib.contextmanager
def started(command: Sequence[str], port: int) -> Iterator[Server]:
    """Runs any program that listens on the port."""
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(["taskset", "-c", str(SERVER_CORE), *command], stdout=log, stderr=log)
        try:
            _wait_for(port, process)
            yield Server(port, process.pid)
            if process.poll() is not None:
                raise ChildProcessError(f"the server exited with status {process.returncode}")
        except Exception as error:
            log.seek(0)
            error.add_note(f"The log of {' '.join(command)} ends:\n{log.read()[-1500:].decode(errors='replace')}")
            raise
        finally:
            process.kill()
            process.wait()


def _command(name: str, port: int, data: str) -> list[str]:
    if name == "seawall":
        return [sys.executable, "-m", "seawall", "serve", "--port", str(port), "--http-port", "0", "--data", data]
    if name == "nats":
        return [program("nats-server"), "-a", LOOPBACK, "-p", str(port)]
    if name == "jetstream":
        return [*_command("nats", port, data), "--jetstream", "--store_dir", data]
    if name == PLAIN_WRITES:
        return [compiled(Path(__file__).with_name("plain_writes.c")), str(port)]
    place = ["--bind", LOOPBACK, "--port", str(port), "--dir", data]
    return [program("valkey-server", "redis-server"), *place, "--save", "", "--maxclients", "19000", *_VALKEYS[name]]


def _tls(name: str, port: int, folder: str) -> list[str]:
    both = f"{folder}/server.pem"
    trustme.CA().issue_cert(LOOPBACK).private_key_and_cert_chain_pem.write_to_path(both)
    if name == "seawall":
        return ["--tls-cert", both]
    if name == "nats":
        return ["--tls", "--tlscert", both, "--tlskey", both]
    return f"--port 0 --tls-port {port} --tls-cert-file {both} --tls-key-file {both} --tls-auth-clients no".split()


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return probe.getsockname()[1]


def _wait_for(port: int, process: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError), socket.create_connection((LOOPBACK, port), 1):
            return
        time.sleep(0.01)
    raise ChildProcessError("the server did not start")
