"""Workers that share one agent port, under real gunicorn and behind real HAProxy."""

import contextlib
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.http import get
from tests.support.processes import environment, free_port, program
from tests.support.uvicorn import ROOT
from tests.support.waiting import TIMEOUT_S, wait_until

HAPROXY = """
defaults
    mode http
    timeout connect 5s
    timeout client 30s
    timeout server 30s
listen site
    bind 127.0.0.1:{front}
    server only 127.0.0.1:{port} weight 100 agent-check agent-inter 10ms agent-port {agent}
"""


@contextlib.contextmanager
def running(command, **variables):
    with subprocess.Popen(command, cwd=ROOT, env=environment(**variables)) as process:
        try:
            yield process
        finally:
            process.terminate()
            process.wait(TIMEOUT_S)


def workers_of(master):
    return set(Path(f"/proc/{master.pid}/task/{master.pid}/children").read_text().split())


@pytest.mark.parametrize("stop", [signal.SIGTTOU, signal.SIGHUP], ids=["one worker stops", "reload"])
@pytest.mark.slow
def test_traffic_returns_by_itself_after_some_workers_have_drained(tmp_path, stop):
    ports = {name: free_port() for name in ("front", "port", "agent")}
    (config := tmp_path / "haproxy.cfg").write_text(HAPROXY.format(**ports))
    gunicorn = [sys.executable, "-m", "gunicorn", "-w", "2", "-k", "uvicorn.workers.UvicornWorker"]
    gunicorn += ["-b", f"127.0.0.1:{ports['port']}", "tests.asgi.gated_site:worker()"]

    def serving():
        """The workers that answered, if every request was served."""
        with contextlib.suppress(OSError):
            answers = [get(ports["front"], "/") for _ in range(200)]
            if all(status == 200 for status, _ in answers):
                return {body.decode() for _, body in answers}
        return set()

    with (
        running(gunicorn, AGENT_PORT=str(ports["agent"]), HOME=str(tmp_path)) as master,
        running([program("haproxy"), "-db", "-f", config]),
    ):
        wait_until(lambda: len(serving()) == 2)
        before = workers_of(master)
        master.send_signal(stop)
        wait_until(lambda: len(workers_of(master) & before) == (1 if stop == signal.SIGTTOU else 0))
        wait_until(lambda: serving() == workers_of(master) != set())
