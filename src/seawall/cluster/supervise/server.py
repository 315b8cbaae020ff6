"""One server: its folder and its process. It keeps its address and its data across restarts."""

import math
import os
import signal
import subprocess
import time
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from seawall.base.files import explaining
from seawall.cluster.inspect.members import Member, parse_all
from seawall.cluster.remote import Remote
from seawall.cluster.supervise.config import AOF_FOLDER, MEMBERS_FILE, Config
from seawall.cluster.supervise.parent_death import with_parent_death_signal
from seawall.engine.valkey.net.address import Address, Endpoint
from seawall.errors import StorageError, Unavailable

_TAIL_BYTES = 4096

_parsed = lru_cache(256)(parse_all)


class Server(Remote):
    """A server that this process starts and stops."""

    def __init__(self, endpoint: Endpoint, folder: Path, config: Config, prefix: Sequence[str] = ()) -> None:
        """`prefix` is a command to run the program under, which must `exec` it."""
        super().__init__(endpoint, Address((endpoint,), password=config.password))
        self.folder = folder
        self.log = folder / "server.log"
        self.process: subprocess.Popen[bytes] | None = None
        self._config = config
        self._prefix = prefix

    @property
    def running(self) -> bool:
        return self.process is not None and self.process.poll() is None

    @property
    def has_data(self) -> bool:
        return (self.folder / AOF_FOLDER).exists()

    def since_last_write_s(self) -> float:
        """The seconds since its AOF last changed. Infinite if it has none."""
        try:
            return time.time() - max(path.stat().st_mtime for path in (self.folder / AOF_FOLDER).iterdir())
        except (OSError, ValueError):
            return math.inf

    def remembered(self) -> list[Member]:
        """The cluster's members, from this server's own file. Empty if it has never been part of a cluster."""
        known = self._members()
        return known if len(known) > 1 or any(member.slots for member in known) else []

    def holds_nothing(self) -> bool:
        """Whether a non-member's folder is safe to clear. Data with no members file may be a shard's last copy."""
        return not self.has_data or len(self._members()) == 1

    def _members(self) -> list[Member]:
        try:
            return _parsed((self.folder / MEMBERS_FILE).read_bytes())
        except (FileNotFoundError, Unavailable):
            return []

    def require_data(self) -> None:
        """Raises `StorageError` if a server that has run before has lost its files."""
        for path in (self.folder / MEMBERS_FILE, self.folder / AOF_FOLDER):
            if not os.path.exists(path):
                raise StorageError(
                    f"{path} is missing, and an empty server can wipe its shard: restore it from a backup"
                )

    def start(self) -> None:
        """Starts the process, without waiting for it to listen. On Linux it does not outlive the calling thread."""
        settings = self.folder / "server.conf"
        command = [*self._prefix, os.path.abspath(self._config.program.path), settings.name]
        with explaining(StorageError, f"cannot start the server {self} in {self.folder}"):
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            settings.touch(0o600)
            settings.write_text(self._config.text(self.endpoint, bool(self.remembered())))
            if self.log.exists():
                self.log.replace(self.log.with_suffix(".log.1"))
            with self.log.open("wb") as log:
                # Its own process group keeps a terminal's Ctrl-C from it: servers must stop in order.
                self.process = subprocess.Popen(
                    with_parent_death_signal(command),
                    cwd=self.folder,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    process_group=0,
                    umask=0o077,
                )

    def signal(self, number: int) -> None:
        if self.process:
            self.process.send_signal(number)

    def kill(self) -> None:
        """Kills its process group, since a child that is writing a snapshot would go on holding its files."""
        if self.process and self.running:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def why_ended(self) -> str:
        status = self.process.returncode if self.process else 0
        if status < 0:
            return f"the server {self} was ended by signal {-status}: see {self.log}"
        try:
            with self.log.open("rb") as log:
                log.seek(max(0, self.log.stat().st_size - _TAIL_BYTES))
                last = log.read().decode(errors="replace").strip().rpartition("\n")[2]
        except OSError:
            last = ""
        return f"the server {self} exited with status {status}, and {self.log} ends with {last!r}"
