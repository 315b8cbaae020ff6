"""Trouble on the gate's side that must not fail a request, or go unseen."""

import asyncio
import socket

from seawall.asgi import Gate
from tests.asgi.calling import App, Call


async def test_an_agent_port_that_is_taken_is_logged_and_fails_no_request(caplog):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert (await Call(Gate(App(), agent_port=taken.getsockname()[1]))).status == 200
    assert "cannot use its agent_port" in caplog.text


async def test_a_failure_to_read_a_waiting_request_is_logged_if_the_application_never_reads_it(caplog):
    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 204, "headers": []})

    async def broken():
        raise RuntimeError("a middleware failed")

    gate = Gate(app, rate="5/s", pace=5)
    await asyncio.gather(*(Call(lambda scope, receive, send: gate(scope, broken, send)) for _ in range(2)))
    assert "a middleware failed" in caplog.text


async def test_only_a_page_is_told_to_wait_for_more_than_one_request():
    gate = Gate(App(), rate="20/min")
    for _ in range(20):
        await Call(gate)
    program, page = await Call(gate), await Call(gate, headers={"accept": "text/html"})
    assert int(program.headers["retry-after"]) <= 5 < 50 < int(page.headers["retry-after"])


async def test_scripts_past_the_rate_wait_for_their_turns_but_only_so_many():
    gate, script = Gate(App(), rate="20/min"), {"sec-fetch-dest": "script"}
    for _ in range(20):
        await Call(gate)
    calls = [Call(gate, headers=script) for _ in range(20)]
    assert (await calls[-1]).status == 429
    assert [call.task.cancel() for call in calls] == [True] * 10 + [False] * 10
