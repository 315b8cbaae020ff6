"""The machine: a core for the server, a core for the load, and the programs on it."""

import functools
import os
import platform
import re
import resource
import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from seawall.base import build

if sys.platform != "linux":
    sys.exit("the benchmarks need Linux")

_CORES = sorted(os.sched_getaffinity(0))[:2]
SERVER_CORE, LOAD_CORE = _CORES[0], _CORES[-1]


def prepare() -> None:
    """Makes this process, and whatever it starts but a server, the load."""
    if SERVER_CORE == LOAD_CORE:
        sys.exit("the benchmarks need two cores")
    os.sched_setaffinity(0, {LOAD_CORE})
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    for variable in [name for name in os.environ if name.startswith("SEAWALL_") and name != build.SWITCH]:
        del os.environ[variable]  # nodes and clients run with their defaults


def program(*names: str) -> str:
    if found := next(filter(None, map(shutil.which, names)), None):
        return found
    raise FileNotFoundError(f"{' or '.join(names)} is not on PATH: `make bench` installs it")


def compiled(*sources: Path | str) -> str:
    """The program that the C compiler makes of these. It lasts as long as this process."""
    return f"{_build(*sources).name}/program"


@functools.cache
def _build(*sources: Path | str) -> tempfile.TemporaryDirectory[str]:
    folder = tempfile.TemporaryDirectory(prefix="seawall-bench-")
    subprocess.run([program("cc"), "-O2", *sources, "-o", f"{folder.name}/program"], check=True)
    return folder


def describe() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    versions = [
        f"Python {platform.python_version()}",
        f"seawall {version('seawall')} ({build.DESCRIPTION})",
        *(f"{package} {version(package)}" for package in ("uvloop", "hiredis", "msgspec")),
        f"redis-py {version('redis')}",
        _version_of("valkey-server", "redis-server"),
        _version_of("nats-server"),
    ]
    return (
        f"{model[1] if model else platform.machine()}, {os.cpu_count()} cores, {memory:.0f} GB, "
        f"Linux {platform.release()}. Servers run on core {SERVER_CORE} and the load on core {LOAD_CORE}.\n"
        f"{', '.join(versions)}."
    )


def _version_of(*names: str) -> str:
    try:
        path = program(*names)
    except FileNotFoundError:
        return f"no {names[0]}"
    number = re.search(r"\d+(\.\d+)+", subprocess.check_output([path, "--version"], text=True))
    return f"{Path(path).name} {number[0] if number else 'of unknown version'}"
