"""How much memory there is to hold data in: the machine's, or less under a container's or a service's limit."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_LIMIT_FILES = ("memory.max", "memory.high", "memory.limit_in_bytes")
"""cgroup v2's hard limit, its soft limit (past which a process is throttled almost to a stop), and v1's limit."""


def available(process: Path = Path("/proc/self")) -> int:
    """In bytes: the least of the machine's memory and the limits of the process's cgroup and of its ancestors."""
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([machine, *(limit for folder in _cgroup_folders(process) for limit in _limits(folder))])


def _cgroup_folders(process: Path) -> Iterator[Path]:
    """The folder of each cgroup that bounds the process's memory and that a mount shows."""
    own = {}
    for line in _lines(process / "cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _lines(process / "mountinfo"):
        mount, _, filesystem = line.partition(" - ")
        kind, *_, options = filesystem.split(" ")
        if kind not in own or (kind == "cgroup" and "memory" not in options.split(",")):
            continue
        # A container's mount often shows only its own part of the tree, which starts at `root`.
        root, mount_point = map(_unescaped, mount.split(" ")[3:5])
        below = own[kind].relative_to(root) if own[kind].is_relative_to(root) else PurePosixPath()
        for group in (below, *below.parents):
            yield Path(mount_point, group)


def _limits(folder: Path) -> list[int]:
    texts = [line for name in _LIMIT_FILES for line in _lines(folder / name)]
    # cgroup v1 also reports the limits of ancestors that a container cannot see.
    texts += [line.removeprefix("hierarchical_memory_limit ") for line in _lines(folder / "memory.stat")]
    return [int(text) for text in texts if text.isdecimal()]


def _lines(path: Path) -> list[str]:
    """Empty if the file is missing or unreadable, as on a system with no cgroups."""
    with contextlib.suppress(OSError):
        return [os.fsdecode(line) for line in path.read_bytes().splitlines()]
    return []


def _unescaped(field: str) -> str:
    """mountinfo writes a space as `\\040`, and a backslash, which systemd's unit names may have, as `\\134`."""
    return re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), field)
