"""Builds and runs the pub/sub load generator. It is in C, since Python could not keep a server busy."""

import functools
import json
import subprocess
import tempfile
from pathlib import Path

from bench.machine import program
from bench.scenario import Figures
from bench.servers import Server

TOPIC = "t"


def run(server: Server, protocol: str, **options: float) -> Figures:
    """main.c explains the options."""
    command = [f"{_build().name}/generator", protocol, f"port={server.port}", f"pid={server.pid}"]
    command += [f"{name}={value}" for name, value in options.items()]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=180).stdout)


@functools.cache
def _build() -> tempfile.TemporaryDirectory[str]:
    folder = tempfile.TemporaryDirectory(prefix="seawall-bench-")
    sources = sorted(Path(__file__).parent.glob("*.c"))
    subprocess.run([program("cc"), "-O2", *sources, "-o", f"{folder.name}/generator"], check=True)
    return folder
