"""GET and SET from valkey-benchmark. It cannot always keep a server busy, so rates are per second of server CPU."""

import subprocess
import tempfile

from bench.machine import program
from bench.resp import Connection
from bench.scenario import Figures, Scenario, Target, each, ratio
from bench.servers import LOOPBACK, running


def commands(name: str, count: int, depth: int) -> Figures:
    figures = {}
    with tempfile.TemporaryDirectory(prefix="seawall-bench-") as data:
        with running(name, data) as server:
            command = [program("valkey-benchmark", "redis-benchmark")]
            command += f"-h {LOOPBACK} -p {server.port} -r {count // 4} -d 100 -n {count} -P {depth} -t".split()
            for test in ("SET", "GET"):
                before = server.cpu_seconds()
                subprocess.run([*command, test], capture_output=True, check=True, timeout=60)
                figures[f"{test}/CPU s"] = count / (server.cpu_seconds() - before)
            with Connection(server.port) as connection:
                keys = connection.count_keys()
        with running(name, data) as server, Connection(server.port) as connection:
            return figures | {"keys": keys, "missing": abs(keys - connection.count_keys())}


def _scenario(name: str, how: str, count: int, depth: int, gets: float, sets: float) -> Scenario:
    return Scenario(
        name,
        f"SET and GET of 100 B from 50 connections, {how}. Then `kill -9`, a restart, and a count of the keys.",
        each(["seawall", "valkey-aof"], commands, count=count, depth=depth),
        [
            Target("GET/CPU s over Valkey's", ratio("GET/CPU s"), "at least", gets),
            Target("SET/CPU s over Valkey's", ratio("SET/CPU s"), "at least", sets),
        ],
    )


SCENARIOS = [
    _scenario("commands", "one at a time", count=60_000, depth=1, gets=0.9, sets=0.85),
    _scenario("pipelined", "32 deep", count=400_000, depth=32, gets=0.7, sets=0.8),
]
