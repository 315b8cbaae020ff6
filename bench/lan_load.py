"""One measurement of a feed between hosts on a private LAN. It needs a process, and a network namespace, to itself."""

import contextlib
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bench import machine
from bench.lan import DATAGRAM_FLAGS, NODE, TOKEN, Lan, isolated
from bench.listeners import HEAD, TOPIC, Listeners
from bench.resp import Connection, chunks
from bench.servers import running

SIZE = 100
TICK = 0.001


def run(*arguments: Any) -> dict[str, float]:
    """Gives `_measure` these, in a process that has both cores to share out again."""
    cores = f"{machine.SERVER_CORE},{machine.LOAD_CORE}"
    command = isolated("taskset", "-c", cores, sys.executable, "-m", "bench.lan_load", json.dumps(arguments))
    return json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[1]))


def _measure(
    transport: str, rate: int, seconds: float, hosts: Sequence[tuple[int, int]], flags: Sequence[str] = ()
) -> dict[str, float]:
    """Each host has so many receivers, and loses so many packets in a hundred. The first host's give the figures."""
    with Lan() as lan, running("seawall", flags=[*DATAGRAM_FLAGS, *flags]) as node, contextlib.ExitStack() as stack:
        url, processes = f"seawall://:{TOKEN}@{NODE}:{node.port}", []
        for count, percent in hosts:
            host = lan.host()
            processes.append(Listeners(host.prefix, url, count, transport=transport, on_slow="drop"))
            stack.callback(processes[-1].close)
            processes[-1].wait_until_subscribed()
            host.drop("meta l4proto { udp, tcp }" if percent and transport == "tcp" else "meta l4proto udp", percent)
        before, cpu = lan.bytes_sent, node.cpu_seconds()
        published = _publish(node.port, rate, seconds)
        sent, cpu = lan.bytes_sent - before, node.cpu_seconds() - cpu
        found = [process.findings(published) for process in processes]
    everyone = [each for findings in found for each in findings]
    return {
        "messages/s": statistics.mean(each["delivered"] / each["seconds"] for each in found[0]),
        "lost %": 100 * statistics.mean(each["lost"] for each in found[0]) / published,
        **{f"{name} ms": max(each[name] for each in found[0]) for name in ("p50", "p99", "max")},
        "bytes sent/message": sent / published,
        "server busy": cpu / seconds,
        **{fault: sum(each[fault] for each in everyone) for fault in ("missing", "misordered")},
    }


def _publish(port: int, rate: int, seconds: float) -> int:
    with Connection(port) as publisher:
        publisher.pipeline(chunks([("AUTH", TOKEN)]))
        start, sent, padding = time.monotonic(), 0, b"x" * (SIZE - HEAD.size)
        while (now := time.monotonic()) < start + seconds:
            due = range(sent, min(int((now - start) * rate) + 1, sent + 2000))
            publisher.pipeline(chunks(("PUBLISH", TOPIC, HEAD.pack(n, start + n / rate) + padding) for n in due))
            sent += len(due)
            time.sleep(max(0, max(start + sent / rate, now + TICK * (rate > 1 / TICK)) - time.monotonic()))
    return sent


if __name__ == "__main__":
    machine.prepare()
    print(json.dumps(_measure(*json.loads(sys.argv[1]))))
