"""Alerts that the engine cannot take wait for it, and none is dropped in silence."""

import asyncio

import pytest

import seawall
from seawall.engine import contract as ops
from seawall.errors import Full, OutcomeUnknown, Unavailable
from tests.support.in_process import serving
from tests.support.waiting import take, until


class Refusing:
    """Makes an engine fail each write of alerts with `error`, while that is set."""

    def __init__(self, engine):
        self.error, self.refused, self._write = None, 0, engine.write
        engine.write = self.write

    def write(self, batch, done, *rest):
        if self.error and isinstance(batch[0], ops.Publish) and batch[0].topic == seawall.ALERTS.encode():
            self.refused += 1
            asyncio.get_running_loop().call_soon(done, [self.error])
        else:
            self._write(batch, done, *rest)


@pytest.fixture(params=["embedded", "valkey"])
async def server(request, tmp_path):
    engine = request.getfixturevalue("standalone_url") if request.param == "valkey" else None
    async with serving(tmp_path, engine, patchable=True) as server:
        yield server


@pytest.fixture
async def fabric(server):
    async with seawall.connect(f"seawall://127.0.0.1:{server.port.number}") as fabric:
        yield fabric


async def come_and_go(fabric, names):
    for name in names:
        await (await fabric.topic("t").subscribe(name=name)).close()
    await until(lambda: is_alone(fabric))


async def is_alone(fabric):
    return len(await fabric.receivers()) == 1


@pytest.mark.parametrize("error", [Full, Unavailable, OutcomeUnknown])
async def test_alerts_arrive_in_order_once_the_engine_takes_them_again(server, fabric, error):
    engine = Refusing(server.node.engine)
    async with fabric.topic(seawall.ALERTS, type=seawall.Alert).subscribe() as alerts:
        engine.error = error("not now")
        await come_and_go(fabric, "ab")
        await until(lambda: engine.refused)
        await come_and_go(fabric, "c")
        engine.error = None
        assert [event.value.receiver.name for event in await take(alerts, 3, timeout=5)] == ["a", "b", "c"]


async def test_past_the_bound_an_alert_says_how_many_were_dropped(server, fabric, monkeypatch, caplog):
    monkeypatch.setattr("seawall.node.monitoring.alerts.MAX_WAITING_BYTES", 1)
    engine, raised = Refusing(server.node.engine), []
    server.node.alerts.listeners.append(raised.extend)
    async with fabric.topic(seawall.ALERTS, type=seawall.Alert).subscribe() as alerts:
        engine.error = Full("no room")
        await come_and_go(fabric, "abcd")
        await until(lambda: len(raised) == 4)
        engine.error = None
        kept, notice = (event.value.receiver for event in await take(alerts, 2))
        assert kept.name == "a" and (notice.kind, notice.feed, notice.lost) == ("node", seawall.ALERTS, 3)
        await come_and_go(fabric, "e")
        assert (await take(alerts, 1))[0].value.receiver.name == "e"
    assert "alerts are being dropped" in caplog.text


async def test_a_node_that_stops_logs_the_alerts_that_it_could_not_store(tmp_path, caplog):
    async with (
        serving(tmp_path, patchable=True) as server,
        seawall.connect(f"seawall://127.0.0.1:{server.port.number}") as fabric,
    ):
        Refusing(server.node.engine).error = Full("no room")
        await fabric.topic("t").subscribe()
    assert "1 alerts may not have reached" in caplog.text
