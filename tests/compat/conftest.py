import re

import pytest

from tests.compat.frames import Connection
from tests.support.processes import ValkeyProcess

# A node follows this release in the words of its errors, and where releases behave differently.
FOLLOWED = rb"valkey_version:9\.1\."

TOKEN = "a-token-for-the-tests"


class Reference(ValkeyProcess):
    def __init__(self, folder):
        super().__init__(folder)
        with Connection(self.port) as connection:
            self.current = bool(re.search(FOLLOWED, connection.ask("INFO", "server").body))


@pytest.fixture
def reference(tmp_path):
    server = Reference(tmp_path)
    yield server
    server.kill()


@pytest.fixture
def guarded_node(start_node):
    return start_node(env={"SEAWALL_TOKEN": TOKEN})
