"""A server's configuration file. All servers get the same one but for their address, since any may become a primary."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from hashlib import sha256

from seawall.base.limits import MIB
from seawall.cluster.supervise.label import DIRECTIVE, Label
from seawall.cluster.supervise.program import Program
from seawall.engine import memory
from seawall.engine.valkey.net.address import Endpoint

NODE_TIMEOUT_S = 2.0
BUS_OFFSET = 10_000
"""A server's cluster bus listens this far above the port on which it serves clients."""

VALIDITY_FACTOR = 10
"""A replica that has been without its primary for this many node timeouts may no longer replace it."""

MEMBERS_FILE = "nodes.conf"
AOF_FOLDER = "appendonlydir"


@dataclass(frozen=True)
class Config:
    """The settings that all of a supervisor's servers share."""

    program: Program
    max_memory: int
    """Each server's `maxmemory`, in bytes."""
    node_timeout: float = NODE_TIMEOUT_S
    password: str | None = field(default=None, repr=False)
    label: Label | None = None
    extra: Mapping[str, object] = field(default_factory=dict)
    """Directives to add or replace, in the file's own syntax."""

    def text(self, endpoint: Endpoint, is_member: bool = True) -> str:
        """The text of the config file. A supervised server that is not yet a member refuses to serve replicas."""
        directives: dict[str, object] = {
            "bind": endpoint.host,
            "port": endpoint.port,
            "bind-source-addr": endpoint.host,
            "cluster-announce-ip": endpoint.host,
            "replica-announce-ip": endpoint.host,
            # Protected mode would refuse the other servers, whose source is not 127.0.0.1.
            "protected-mode": "no",
            "appendonly": "yes",
            "appendfsync": "everysec",
            "appenddirname": AOF_FOLDER,
            "auto-aof-rewrite-min-size": max(64 * MIB, self.max_memory // 2),
            "save": '""',
            "shutdown-on-sigterm": "now force",
            "maxmemory": self.max_memory,
            "maxmemory-policy": "noeviction",
            "cluster-enabled": "yes",
            "cluster-config-file": MEMBERS_FILE,
            "cluster-node-timeout": round(self.node_timeout * 1000),
            "cluster-replica-validity-factor": VALIDITY_FACTOR,
            # Valkey's own migration ignores hosts.
            "cluster-allow-replica-migration": "no",
            "cluster-require-full-coverage": "no",
            "repl-diskless-sync-delay": 0,
            # CLUSTER SLOTS leaves out a replica until something has been replicated, if only a ping.
            "repl-ping-replica-period": 1,
            # The backlog counts towards maxmemory. Each of the other buffers holds several values of 64 MiB.
            "repl-backlog-size": min(256 * MIB, self.max_memory // 4),
            "client-output-buffer-limit replica": f"{max(512 * MIB, self.max_memory)} 0 0",
            "client-output-buffer-limit pubsub": f"{256 * MIB} 0 0",
            "cluster-link-sendbuf-limit": 256 * MIB,
        }
        if self.program.has_slot_stats:
            directives["cluster-slot-stats-enabled"] = "yes"
        if self.label:
            directives[DIRECTIVE] = _quoted(self.label.title())
        if self.label and not is_member:
            # It may have the address of a primary whose folder was lost, and replicas that copied it would be wiped.
            login = f"#{sha256(self.password.encode()).hexdigest()}" if self.password else "nopass"
            directives["user default"] = f"on {login} ~* &* +@all -psync -sync"
        if self.password:
            directives["requirepass"] = directives["masterauth"] = _quoted(self.password)
        return "".join(f"{name} {value}\n" for name, value in {**directives, **self.extra}.items())


def memory_share(servers: int) -> int:
    """The `maxmemory`, in bytes, for each of `servers` on this machine.

    Half of the memory is left for buffers and forks.
    """
    return memory.available() // (2 * servers) // MIB * MIB


def _quoted(text: str) -> str:
    return '"' + "".join(f"\\x{byte:02x}" for byte in text.encode()) + '"'
