import errno
import socket

import pytest

from seawall.cluster.supervise import layout, program
from seawall.cluster.supervise.config import BUS_OFFSET, Config
from seawall.cluster.supervise.folder import Folder
from seawall.engine.valkey.net.address import Endpoint
from seawall.errors import Invalid, StorageError


def program_that_says(folder, version):
    path = folder / "server"
    path.write_text(f"#!/bin/sh\necho '{version}'\n")
    path.chmod(0o700)
    return str(path)


def test_without_a_server_program_it_says_how_to_get_one(up, tmp_path):
    assert "brew install valkey" in up(env={"PATH": str(tmp_path)}).command.failed()
    assert not (tmp_path / "data").exists()


@pytest.mark.parametrize(("version", "complaint"), [("Redis server v=6.2.1", "too old"), ("ls 9.1", "neither")])
def test_an_unfit_program_is_refused(tmp_path, version, complaint):
    with pytest.raises(Invalid, match=complaint):
        program.find(program_that_says(tmp_path, version))


@pytest.mark.parametrize(("version", "has"), [("Redis server v=7.0.15", False), ("Valkey server v=9.1.0", True)])
def test_slot_statistics_are_asked_only_of_a_server_that_has_them(tmp_path, version, has):
    config = Config(program.find(program_that_says(tmp_path, version)), max_memory=1 << 30)
    assert ("cluster-slot-stats-enabled yes" in config.text(Endpoint("127.0.0.11", 7400))) == has


@pytest.mark.parametrize("offset", [0, BUS_OFFSET])
def test_a_port_in_use_is_named(up, port, offset):
    with socket.create_server((layout.HOSTS[0], port + offset)):
        assert f"{layout.HOSTS[0]}:{port + offset} is in use" in up().command.failed()


def test_a_missing_loopback_address_comes_with_the_command_that_adds_it(monkeypatch):
    def bind(*_):
        raise OSError(errno.EADDRNOTAVAIL, "Can't assign requested address")

    monkeypatch.setattr(socket.socket, "bind", bind)
    with pytest.raises(Invalid, match=r"lacks the loopback address 127.0.0.11.*ifconfig lo0 alias"):
        layout.check_free(layout.shards(7400)[0])


@pytest.mark.parametrize(("name", "complaint"), [("notes", "holds files, but no cluster"), ("cluster.json", "damaged")])
def test_a_folder_with_something_else_in_it_is_refused(tmp_path, name, complaint):
    (tmp_path / name).write_text("mine")
    with pytest.raises(StorageError, match=complaint), Folder(tmp_path).held():
        pass
    assert (tmp_path / name).read_text() == "mine"
