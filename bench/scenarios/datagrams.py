"""Feeds by UDP and multicast, between hosts on a private LAN whose loss nftables makes.

Each measurement runs in a process, and a network namespace, of its own.
"""

import contextlib
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from bench.lan import DATAGRAM_FLAGS, NODE, TOKEN, Lan, isolated
from bench.listeners import HEAD, TOPIC, Listeners
from bench.resp import Connection, chunks
from bench.scenario import Figures, Scenario, Target, figure, ratio
from bench.servers import running

SIZE = 100
TICK = 0.001


def measure(
    transport: str, rate: int, seconds: float, hosts: Sequence[tuple[int, int]], flags: Sequence[str] = ()
) -> Figures:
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


def _subject(*arguments: Any) -> Callable[[], Figures]:
    command = [sys.executable, "-m", "bench.scenarios.datagrams", json.dumps(arguments)]
    return lambda: json.loads(subprocess.check_output(isolated(*command), cwd=Path(__file__).parents[2]))


def _crybaby(transport: str, rate: int, *flags: str) -> dict[str, Callable[[], Figures]]:
    return {
        f"seawall {transport}{label}": _subject(transport, rate, 6, [(3, 0), (1, percent)], flags)
        for label, percent in (("", 0), (", crybaby", 50))
    }


SCENARIOS = [
    Scenario(
        "udp-intake",
        f"One Python receiver is sent 200,000 messages of {SIZE} B a second.",
        {
            "seawall": _subject("udp", 200_000, 4, [(1, 0)]),
            "seawall, 5% loss": _subject("udp", 100_000, 4, [(1, 5)]),
        },
        [
            Target("messages/s", figure("messages/s"), "at least", 100_000),
            Target("lost %", figure("lost %"), "at most", 0),
            Target("lost % at half that rate, with 5% loss", figure("lost %", "seawall, 5% loss")),
        ],
    ),
    Scenario(
        "udp-crybaby",
        "Three receivers, and a fourth that loses half of its datagrams or none. The feed is over udp_rate, of 6 MB.",
        _crybaby("multicast", 60_000, "--udp-rate", "6MB") | _crybaby("udp", 60_000, "--udp-rate", "6MB"),
        [
            Target(
                f"the three's throughput by {transport}, over what it is with no crybaby",
                ratio("messages/s", f"seawall {transport}", f"seawall {transport}, crybaby"),
                "at least",
                0.95,
            )
            for transport in ("multicast", "udp")
        ],
    ),
    Scenario(
        "udp-wire",
        "10,000 messages a second go to one receiver, or to five on each of four hosts. TCP's bytes count too.",
        {
            "seawall, 1": _subject("multicast", 10_000, 4, [(1, 0)]),
            "seawall, 20": _subject("multicast", 10_000, 4, [(5, 0)] * 4),
            "seawall, 20 by tcp": _subject("tcp", 10_000, 4, [(5, 0)] * 4),
        },
        [
            Target(
                "bytes for 20 over those for 1",
                ratio("bytes sent/message", "seawall, 1", "seawall, 20"),
                "at most",
                1.2,
            ),
            Target("the same by TCP", ratio("bytes sent/message", "seawall, 1", "seawall, 20 by tcp")),
        ],
    ),
    Scenario(
        "udp-latency",
        "500 messages a second to one receiver, whose host loses a share of the packets that come.",
        {
            f"seawall {transport}, {percent}% loss": _subject(transport, 500, 5, [(1, percent)])
            for percent in (0, 1, 5, 20)
            for transport in ("tcp", "udp", "multicast")
        },
        [
            Target(
                f"UDP's p99 over TCP's, at {percent}% loss",
                ratio("p99 ms", f"seawall tcp, {percent}% loss", f"seawall udp, {percent}% loss"),
            )
            for percent in (0, 1, 5, 20)
        ],
    ),
]

if __name__ == "__main__":
    print(json.dumps(measure(*json.loads(sys.argv[1]))))
