"""Reads what each process holds. A reading is keyed by its owner and its quantity."""

import asyncio
import contextlib
import os
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from bench.lan import TOKEN
from tests.support.http import get

MIB = 1024 * 1024


def of_process(pid):
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return {
        "memory, MiB": int(status["VmRSS"].split()[0]) / 1024,
        "descriptors": len(os.listdir(f"/proc/{pid}/fd")),
        "threads": int(status["Threads"]),
    }


class Client:
    """This process. A task counts once it has lasted from one reading to the next.

    The busier the machine, the more of the brief ones are under way, and that is no leak.
    """

    def __init__(self):
        self._tasks = set()

    def read(self):
        before, self._tasks = self._tasks, asyncio.all_tasks()
        return named("client", of_process(os.getpid()) | {"tasks": len(before & self._tasks)})


def metrics(node):
    """Each summed over its labels."""
    status, page = get(node.http_port, "/metrics", authorization=f"Bearer {TOKEN}")
    assert status == 200, page
    families = text_string_to_metric_families(page.decode())
    return {family.name: sum(sample.value for sample in family.samples) for family in families}


def of_fabric(fabric):
    """Of its first node, which lives longest, and of its storage. It blocks."""
    node = fabric.nodes[0]
    figures = metrics(node)
    own = of_process(node.process.pid) | {"tasks": figures["seawall_tasks"]}
    stored = {"logs, MiB": figures["seawall_engine_log_bytes"] / MIB}
    if fabric.cluster:
        servers = fabric.cluster.servers
        stored["data, MiB"] = sum(int(server.info("memory")["used_memory"]) for server in servers) / 3 / MIB
        stored["keys"] = sum(server.call("DBSIZE") for server in servers) / 3
        stored["connections"] = sum(int(server.info("clients")["connected_clients"]) for server in servers)
        stored["append files, MiB"] = sum(_size(server.folder.rglob("*")) for server in servers) / len(servers)
    else:
        stored["data, MiB"] = figures["seawall_engine_memory_bytes"] / MIB
        segments = list(node.data.glob("*.log"))
        stored["disk, MiB"] = _size(set(node.data.iterdir()).difference(segments))
        stored["segments, MiB"], stored["segment files"] = _size(segments), len(segments)
    return named(f"{fabric.name} node", own) | named(f"{fabric.name} store", stored)


def named(owner, readings):
    return {(owner, quantity): value for quantity, value in readings.items()}


def _size(paths):
    total = 0
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            total += path.stat().st_size
    return total / MIB
