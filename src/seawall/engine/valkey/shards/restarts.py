"""Decides whether a server can restart without losing acknowledged writes.

A primary that comes back before a replica has replaced it is still the primary. Its replicas copy it, and so drop every
write that its disk lacked. Either the disk must have every write, or something must keep a failed primary down.
"""

import re
from collections.abc import Mapping

from seawall.engine.valkey.net.address import Address, is_ip_address
from seawall.engine.valkey.net.connection import Connection

_SUPERVISED_PATH = re.compile(r".*/servers/(?P<ip>[^/]+)-(?P<port>\d+)/server\.conf")

_SYNCED = {"appendfsync": "always", "no-appendfsync-on-rewrite": "no"}


async def risk(connection: Connection, address: Address, timeout_s: float) -> str:
    """Says how a quick restart of this server as a primary could lose data, and what to do. Empty if it could not."""
    if address.restarts_held:
        return ""
    info = await connection.info("server", "persistence", timeout=timeout_s)
    if is_supervised(info):
        return ""
    if info.get("aof_enabled") != "1":
        return _explained(connection, "does not have appendonly on", "Set appendonly to yes and appendfsync to always")
    settings = await connection.config(*_SYNCED, timeout=timeout_s)
    if "appendfsync" not in settings and not address.always_syncs:
        cure = "Set appendfsync to always, and say so by adding ?appendfsync=always to the URL"
        return _explained(connection, "does not let this user read its appendfsync with CONFIG GET", cure)
    for name, wanted in _SYNCED.items():
        if settings.get(name, wanted) != wanted:
            return _explained(connection, f"has {name} {settings[name]}", f"Set {name} to {wanted}")
    return ""


def is_supervised(info: Mapping[str, str]) -> bool:
    """Whether `seawall cluster up` runs the server.

    That command puts the config file in a folder named for the server's IP address and port. INFO gives the file's path
    even to a user who is denied CONFIG.
    """
    path = _SUPERVISED_PATH.fullmatch(info.get("config_file", ""))
    return path is not None and is_ip_address(path["ip"]) and path["port"] == info.get("tcp_port")


def _explained(connection: Connection, fault: str, cure: str) -> str:
    return (
        f"Valkey at {connection.endpoint} {fault}. A primary that restarts before a replica has replaced it makes its "
        f"replicas drop the writes that its disk lacks. {cure}; or run the servers with `seawall cluster up`; or, if "
        "a failed primary is always kept down until it is replaced, add ?restarts=held to the URL"
    )
