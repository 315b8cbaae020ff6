"""How many connections the system lets a node hold, and hold back."""

import contextlib
import logging
import resource
from pathlib import Path

log = logging.getLogger("seawall")

BACKLOG = 65_535
ROOMY_BACKLOG, ROOMY_CONNECTIONS = 4096, 10_000
MOST_FILES = 1 << 20


def raise_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (hard, 10_240):  # macOS reports a hard limit that it will not grant, and grants this
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
            return


class Room:
    """Shared by a node's listeners. Some descriptors are kept for the engine, for checks, and to say no with."""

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
        self._wanted = wanted

    def say_what_caps_it(self) -> None:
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
