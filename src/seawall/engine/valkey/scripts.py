"""Joins the Lua files in `lua/` into the three scripts that a node runs."""

from hashlib import sha1
from importlib.resources import files
from typing import NamedTuple

from seawall.base.limits import MAX_VALUE_BYTES, MIB
from seawall.engine.contract import APPEND_BUDGET_BYTES, SMALL_APPEND_BYTES

MAX_REPLY_BYTES = 256 * MIB
"""The most bytes of values in the reply to one round, and in the replies to all of one job's large groups."""

_LIMITS = f"local {MAX_VALUE_BYTES=} local {MAX_REPLY_BYTES=} local {APPEND_BUDGET_BYTES=} local {SMALL_APPEND_BYTES=}"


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
        f"#!lua {flags}\nlocal WRITES = {str(writes).lower()}\n"
        + _lua("call", "logs", "maps", "receipts")
        + f"local function define_other_steps()\n{_LIMITS}\n{rare}end\n"
        + _lua("run")
    )
    return Script(source, sha1(source.encode(), usedforsecurity=False).hexdigest().encode())


READ = _script("flags=no-writes", writes=False)
WRITE = _script("", writes=True)
WRITE_WHEN_FULL = _script("flags=allow-oom", writes=True)
"""Runs even when Valkey is out of memory, after it has refused `WRITE`. The call's header limits what it may add."""
