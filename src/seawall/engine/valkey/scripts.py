"""The Lua in `lua/`, put together as the three scripts that a node runs."""

from hashlib import sha1
from importlib.resources import files
from typing import NamedTuple

from seawall.engine.contract import Op

_GROWING_STEPS = " ".join(op.__name__.lower() for op in Op.__subclasses__() if op.traits.room in ("replaces", "adds"))
"""The steps that a full shard refuses. Such an operation's step is named after its class, in lower case."""


class Script(NamedTuple):
    source: str
    sha: bytes


def _lua(*names: str) -> str:
    return "".join((files("seawall.engine.valkey") / "lua" / f"{name}.lua").read_text() for name in names)


def _script(flags: str, writes: bool) -> Script:
    # Lua makes each function anew on each run, so the rare steps are defined only when one is asked for.
    rare = _lua(
        "scans", "reading", "followers", "cursors", "cleanup", "room", "limits", "leases", "fabric_config", "strings"
    )
    source = (
        f"#!lua {flags}\nlocal WRITES = {str(writes).lower()}\nlocal GROWING_STEPS = '{_GROWING_STEPS}'\n"
        + _lua("call", "logs", "maps", "receipts")
        + f"local function define_other_steps()\n{rare}end\n"
        + _lua("run")
    )
    return Script(source, sha1(source.encode(), usedforsecurity=False).hexdigest().encode())


READ = _script("flags=no-writes", writes=False)
WRITE = _script("", writes=True)
WRITE_WHEN_FULL = _script("flags=allow-oom", writes=True)
"""For when Valkey has refused `WRITE` for want of memory. The call's header says what it may add."""
