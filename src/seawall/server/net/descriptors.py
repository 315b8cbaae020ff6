"""The limit on a node's connections, which follows from the system's limit on open files."""

import contextlib
import logging
import resource
from pathlib import Path

log = logging.getLogger("seawall")

BACKLOG = 65_535
ROOMY_BACKLOG, ROOMY_CONNECTIONS = 4096, 10_000
"""The node warns at its start if the system allows a shorter accept queue, or fewer connections, than these."""
MOST_FILES = 1 << 20


def raise_limit() -> None:
    """Raises the process's soft limit on open files as far as the system allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (hard, 10_240):  # macOS reports a hard limit that it will not grant, and grants this
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
            return


class Room:
    """The budget of file descriptors that a node's listeners share.

    Clients may use `sockets` descriptors, of which `limit` may be RESP connections and browsers' feeds. The rest are
    reserved: `for_checks` for health checks, `for_refusals` for refusing clients, and the others for the engine.
    """

    def __init__(self, wanted: int | None) -> None:
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._files = MOST_FILES if files == resource.RLIM_INFINITY else min(files, MOST_FILES)
        kept = min(512, self._files // 3)
        self.sockets = self._files - kept
        self.limit = min(wanted or MOST_FILES, self.sockets)
        self.for_checks, self.for_refusals = kept // 8, kept // 4
        self.arriving: set[object] = set()
        """The RESP port's sockets that were accepted, and then their protocols, until they are connected."""
        self.refusing = 0
        """How many descriptors are in use for refusals now."""
        self._wanted = wanted

    def say_what_caps_it(self) -> None:
        """Logs the limits, with a warning for each system setting that keeps them low."""
        if self.limit < (self._wanted or ROOMY_CONNECTIONS):
            log.warning(
                "the system allows %d open files, so the node takes at most %d connections: "
                "raise the hard limit (ulimit -Hn, or LimitNOFILE in systemd)",
                self._files,
                self.limit,
            )
        with contextlib.suppress(OSError):
            backlog = min(BACKLOG, int(Path("/proc/sys/net/core/somaxconn").read_text()))
            if backlog < ROOMY_BACKLOG:
                log.warning("the system lets only %d connections wait: raise net.core.somaxconn", backlog)
            else:
                log.info("taking up to %d connections; net.core.somaxconn lets %d more wait", self.limit, backlog)
