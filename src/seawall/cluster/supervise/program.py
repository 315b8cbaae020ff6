"""Finds the server program: Valkey, or Redis on a machine that has none."""

import re
import shutil
import subprocess
from typing import NamedTuple

from seawall.errors import Invalid

_NAMES = ("valkey-server", "redis-server")
_OLDEST = (7, 0)
_HOW_TO_GET = (
    "install Valkey with `apt install valkey-server`, `dnf install valkey`, `brew install valkey` or "
    "`conda install -c conda-forge valkey-server`; redis-server 7.0 or later also works"
)


class Program(NamedTuple):
    """A server program that was found, with its name, Valkey or Redis, and its major and minor version."""

    path: str
    name: str
    version: tuple[int, int]

    @property
    def has_slot_stats(self) -> bool:
        return self.version >= ((8, 2) if self.name == "Redis" else (8, 0))

    def __str__(self) -> str:
        return f"{self.name} {self.version[0]}.{self.version[1]}"


def find(wanted: str | None = None) -> Program:
    """Finds `wanted`, a path or a name on PATH, or else the default. Raises `Invalid` if it is missing or too old."""
    path = next(filter(None, map(shutil.which, [wanted] if wanted else _NAMES)), None)
    if path is None:
        missing = f"{wanted} is not a program" if wanted else f"neither {' nor '.join(_NAMES)} is on PATH"
        raise Invalid(f"{missing}: {_HOW_TO_GET}")
    try:
        said = subprocess.run([path, "--version"], stdin=subprocess.DEVNULL, capture_output=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Invalid(f"cannot run {path} ({error}): {_HOW_TO_GET}") from None
    if not (match := re.search(rb"erver v=(\d+)\.(\d+)", said)):
        raise Invalid(f"{path} is neither Valkey's server nor Redis's: {_HOW_TO_GET}")
    program = Program(path, "Redis" if said.startswith(b"Redis") else "Valkey", (int(match[1]), int(match[2])))
    if program.version < _OLDEST:
        raise Invalid(f"{path} is {program}, which is too old: {_HOW_TO_GET}")
    return program
