"""Builds and runs the pub/sub load generator. It is in C, since Python could not keep a server busy."""

import json
import subprocess
from pathlib import Path

from bench.machine import compiled
from bench.scenario import Figures
from bench.servers import Server

TOPIC = "t"


def run(server: Server, protocol: str, **options: float) -> Figures:
    """main.c explains the options."""
    command = [
        compiled(*sorted(Path(__file__).parent.glob("*.c")), "-lssl"),
        protocol,
        f"port={server.port}",
        f"pid={server.pid}",
    ]
    command += [f"{name}={value}" for name, value in options.items()]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=180).stdout)
