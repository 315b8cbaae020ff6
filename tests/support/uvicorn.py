"""An ASGI application under real uvicorn."""

import contextlib
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.processes import environment, free_port
from tests.support.waiting import wait_until

ROOT = Path(__file__).parents[2]


@contextlib.contextmanager
def uvicorn(app, *flags, folder=".", **variables):
    """Gives the process, with its `port`. The server must log no error."""
    port = free_port()
    command = [sys.executable, "-m", "uvicorn", app, "--port", str(port), "--no-access-log", *flags]
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(command, cwd=ROOT / folder, env=environment(**variables), stdout=log, stderr=log)
        process.port, logged = port, Path(log.name).read_text

        def accepts():
            assert process.poll() is None, logged()
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        try:
            wait_until(accepts)
            yield process
        finally:
            process.kill()
            process.wait()
            print(logged())
        assert "Traceback" not in logged() and "ERROR" not in logged()
