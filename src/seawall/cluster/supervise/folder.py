"""The data folder of a local cluster or of one host. It is private, and has a subfolder for each server.

Its record says whether a local cluster was ever formed. Until then, no client was told of the cluster, so it holds no
data and may be cleared.
"""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import msgspec

from seawall.base.files import explaining, sync_folder
from seawall.engine.valkey.net.address import Endpoint
from seawall.errors import StorageError

_LOCK, _RECORD, _DRAFT, _SERVERS = "lock", "cluster.json", "cluster.new", "servers"


class _Record(msgspec.Struct, forbid_unknown_fields=True):
    formed_on_port: int | None
    host: str | None = None


class Folder:
    """A data folder. Only the supervisor that has entered `held` may use it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._explained = partial(explaining, StorageError, f"cannot use the folder {path}", "give another --data")
        self.port: int | None = None
        """The first port of the cluster that was formed here, if one was."""
        self.host: str | None = None
        """The address of the host whose servers these are. `None` for a whole local cluster."""

    def __str__(self) -> str:
        return str(self.path)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Creates and locks the folder, and reads its record.

        Raises `StorageError` if it is in use or holds other files.
        """
        with contextlib.ExitStack() as stack:
            with self._explained():
                with contextlib.suppress(FileExistsError):  # if it is a file, listing it says so
                    self.path.mkdir(mode=0o700, parents=True)
                names = set(os.listdir(self.path))
                if _RECORD not in names and names - {_LOCK, _DRAFT, "lost+found"}:
                    raise StorageError(f"{self} holds files, but no cluster: give --data a new or empty folder")
                self.path.chmod(0o700)
                try:
                    fcntl.flock(stack.enter_context((self.path / _LOCK).open("ab")), fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise StorageError(
                        f"the cluster in {self} is up already: stop it, or give another --data"
                    ) from None
                self.port, self.host = msgspec.structs.astuple(self._read())
            yield

    def of(self, endpoint: Endpoint) -> Path:
        return self.path / _SERVERS / f"{endpoint.host}-{endpoint.port}"

    def begin_forming(self) -> None:
        """Deletes whatever an interrupted attempt to form the cluster left behind."""
        with self._explained():
            self._write(_Record(None))
            with contextlib.suppress(FileNotFoundError):
                shutil.rmtree(self.path / _SERVERS)

    def ports(self) -> list[int]:
        """The ports of the servers that have a subfolder."""
        return sorted(int(path.name.rpartition("-")[2]) for path in (self.path / _SERVERS).glob("*-*[0-9]"))

    def clear(self, endpoint: Endpoint) -> None:
        with self._explained(), contextlib.suppress(FileNotFoundError):
            shutil.rmtree(self.of(endpoint))

    def mark_formed(self, port: int, host: str | None = None) -> None:
        with self._explained():
            self._write(_Record(port, host))
        self.port, self.host = port, host

    def _read(self) -> _Record:
        try:
            return msgspec.json.decode((self.path / _RECORD).read_bytes(), type=_Record)
        except FileNotFoundError:
            return _Record(None)
        except msgspec.DecodeError:
            raise StorageError(
                f"{self.path / _RECORD} is damaged or from a newer Seawall: restore it, or give another --data"
            ) from None

    def _write(self, record: _Record) -> None:
        with (self.path / _DRAFT).open("wb") as draft:
            draft.write(msgspec.json.encode(record))
            draft.flush()
            os.fsync(draft.fileno())
        (self.path / _DRAFT).replace(self.path / _RECORD)
        sync_folder(self.path)  # if a power cut undid the rename, the next run would clear the servers' data away
