"""The gate under real uvicorn, and behind real HAProxy with the example's configuration."""

import asyncio
import contextlib
import json
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import websockets

from tests.support.http import get
from tests.support.processes import environment, free_port, program
from tests.support.waiting import wait_until

ROOT = Path(__file__).parents[2]


@pytest.fixture
def run():
    started = []

    def start(command, port, **variables):
        variables = {name: str(value) for name, value in variables.items()}
        started.append(process := subprocess.Popen(command, cwd=ROOT, env=environment(**variables)))

        def accepts():
            assert process.poll() is None
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        wait_until(accepts)
        return process

    yield start
    for process in started:
        process.kill()
        process.wait()


def serve(run, name, port, agent_port, *flags):
    command = [sys.executable, "-m", "uvicorn", "tests.asgi.served:api", "--port", str(port), "--no-access-log", *flags]
    return run(command, port, NAME=name, AGENT_PORT=agent_port)


@pytest.mark.parametrize("loop", ["uvloop", "asyncio"])
@pytest.mark.slow
async def test_a_route_that_blocks_the_loop_is_shed_and_a_websocket_is_refused_in_http(run, loop):
    serve(run, "a", port := free_port(), free_port(), "--loop", loop)

    async def status():
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        with contextlib.closing(writer):
            writer.write(b"GET /busy HTTP/1.1\r\nHost: x\r\n\r\n")
            return int((await reader.readline()).split()[1])

    answers = await asyncio.gather(*(status() for _ in range(400)))
    assert set(answers) == {200, 503} and answers.count(503) > 200
    async with websockets.connect(f"ws://127.0.0.1:{port}/echo", proxy=None) as echo:
        await echo.send("hello")
        assert await echo.recv() == "hello"
    with pytest.raises(websockets.InvalidStatus, match="429"):
        await websockets.connect(f"ws://127.0.0.1:{port}/echo", proxy=None)


@pytest.mark.slow
def test_behind_haproxy_a_server_drains_before_it_stops_and_its_replacement_is_taken_in(run):
    ports = {name: free_port() for name in ("FRONT", "A", "B", "C", "A_AGENT", "B_AGENT", "C_AGENT")}
    servers = {name: serve(run, name, ports[name], ports[f"{name}_AGENT"]) for name in "ABC"}
    run([program("haproxy"), "-db", "-f", "examples/haproxy.cfg"], ports["FRONT"], **ports)

    def who_serves():
        answers = [get(ports["FRONT"], "/who") for _ in range(40)]
        assert {status for status, _ in answers} == {200}
        return {json.loads(body) for _, body in answers}

    wait_until(lambda: who_serves() == set("ABC") and json.loads(get(ports["C"], "/ready")[1])["weight"] > 25)
    servers["C"].send_signal(signal.SIGTERM)
    wait_until(lambda: get(ports["C"], "/ready")[0] == 503)
    wait_until(lambda: who_serves() == set("AB") and servers["C"].poll() is not None)
    serve(run, "new", ports["C"], ports["C_AGENT"])
    wait_until(lambda: "new" in who_serves())
