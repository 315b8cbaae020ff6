import subprocess

import pytest

from tests.support.processes import SEAWALL, environment


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (lambda node: ["--port", node.port], "Address already in use"),
        (lambda node: ["--data", node.data], "another node is using"),
        (lambda node: ["--data", node.data / "lock"], "as the data folder"),
        (lambda node: ["--feed-memory", "lots"], "--feed-memory: 'lots' is not a size"),
        (lambda node: ["--config", "missing.toml"], "missing.toml"),
        (lambda node: ["--tls-cert", node.data / "lock"], "PEM certificate"),
    ],
)
def test_a_node_that_cannot_start_says_why_in_one_line(node, tmp_path, flags, cause):
    command = [*SEAWALL, "serve", "--port", "0", *map(str, flags(node))]
    result = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True, timeout=30)
    assert result.returncode == 1 and cause in result.stderr and result.stderr.count("\n") == 1
