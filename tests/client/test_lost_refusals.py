"""A refusal that is lost with the connection does not change the order of a client's writes."""

import asyncio

import pytest

import seawall
from seawall.admission.rate.rates import parse_rate
from seawall.server.rate_limits import RateLimits
from tests.support.in_process import serving
from tests.support.processes import free_port
from tests.support.proxy import Proxy
from tests.support.waiting import until


@pytest.fixture(params=["embedded", "valkey"])
async def proxy(request, tmp_path):
    engine, port = request.getfixturevalue("standalone_url") if request.param == "valkey" else None, free_port()
    async with serving(tmp_path, engine, port=port, address_rate=parse_rate("100000/s")), Proxy(port) as proxy:
        yield proxy


async def test_an_invalid_increment_is_not_applied_after_the_set_behind_it(proxy):
    async with seawall.connect(proxy.url, timeout=30) as fabric:
        entries = fabric.map("m")
        await entries.set("k", "text")
        proxy.dropping_replies = True
        refusal, stored = await asyncio.gather(entries.incr("k"), entries.set("k", 5), return_exceptions=True)
        assert await entries.get("k") == 5 and proxy.connections == 2
        assert isinstance(refusal, seawall.OutcomeUnknown) and stored is None


async def test_a_set_over_the_rate_limit_is_not_applied_after_the_delete_behind_it(proxy, monkeypatch):
    refusals = [seawall.Overloaded("over the rate")]

    def refuse_once(self, address, token):
        if refusals:
            raise refusals.pop()

    async with seawall.connect(proxy.url, timeout=30) as fabric:
        entries = fabric.map("m")
        await entries.set("k", 1)
        monkeypatch.setattr(RateLimits, "take", refuse_once)
        proxy.dropping_replies = True
        refusal, deleted = await asyncio.gather(entries.set("k", 2), entries.delete("k"), return_exceptions=True)
        assert await entries.get("k") is None and proxy.connections == 2
        assert isinstance(refusal, seawall.OutcomeUnknown) and deleted is True


async def test_a_set_that_got_full_is_not_applied_after_the_delete_behind_it(start_node):
    node = start_node("--max-memory", "1MiB")
    async with Proxy(node.port) as proxy, seawall.connect(proxy.url, timeout=30) as fabric:
        entries = fabric.map("m")
        await entries.set("big", "x" * (2 << 20))
        proxy.dropping_replies = proxy.refusing = True
        writes = asyncio.gather(entries.set("k", 1), entries.delete("k"), return_exceptions=True)
        await until(lambda: not proxy.dropping_replies)
        async with seawall.connect(node.url) as other:
            await other.map("m").delete("big")
        proxy.refusing = False
        refusal, _ = await writes
        assert await entries.get("k") is None and isinstance(refusal, seawall.OutcomeUnknown)
