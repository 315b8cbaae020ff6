"""Joins the Lua files in `lua/` into the three scripts that a node runs."""

from hashlib import sha1
from importlib.resources import files
from typing import NamedTuple

from seawall.engine.contract import Op

_GROWING_STEPS = " ".join(op.__name__.lower() for op in Op.__subclasses__() if op.traits.room in ("replaces", "adds"))
"""The steps that a full shard refuses. Such an operation's step is named after its class, in lower case."""


class Script(NamedTuple):
    """A script's text, and the SHA-1 by which `EVALSHA` runs it."""

    source: str
    sha: bytes


def _lua(*names: str) -> str:
    return "".join((files("seawall.engine.valkey") / "lua" / f"{name}.lua").read_text() for name in names)


def _script(flags: str, writes: bool) -> Script:
    # Each run of a script defines its functions again. To save that time, the rare steps are defined only on demand.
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
"""Runs even when Valkey is out of memory, after it has refused `WRITE`. The call's header limits what it may add."""
