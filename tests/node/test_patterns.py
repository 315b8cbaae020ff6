"""A publish costs by the patterns that it matches, on both engines."""

import asyncio
import contextlib

import pytest

from seawall.base import glob
from tests.support.in_process import serving
from tests.support.raw import Raw
from tests.support.waiting import until

SHAPES = ["user.{}.*", "*.user.{}.done", "*.user.{}.*", "user.*.{}.done", "user.*.user.{}.*", "user.?.{}.[a-z]*"]


@pytest.fixture(params=["embedded", "valkey"])
async def server(request, tmp_path):
    engine = request.getfixturevalue("standalone_url") if request.param == "valkey" else None
    async with serving(tmp_path, engine) as server:
        yield server


@pytest.fixture
def tried(monkeypatch):
    """Each pattern that is tried on a name."""
    patterns, matcher = [], glob.matcher

    def counting(pattern):
        matches = matcher(pattern)
        return lambda name: patterns.append(pattern) or matches(name)

    monkeypatch.setattr(glob, "matcher", counting)
    return patterns


async def test_a_publish_is_not_tried_against_idle_patterns_of_any_shape(server, tried):
    patterns = [shape.format(number) for shape in SHAPES for number in range(500)]

    def talk():
        with Raw(server.port.number) as subscriber, Raw(server.port.number) as publisher:
            subscriber.send(["PSUBSCRIBE", *patterns])
            assert [subscriber.reply()[1].decode() for _ in patterns] == patterns
            assert publisher.call("PUBLISH user.x.user.y.done unheard") == 0
            assert publisher.call("PUBLISH user.7.user.8.done heard") == 5
            return {subscriber.reply()[1] for _ in range(5)}

    heard = await asyncio.to_thread(talk)
    assert heard == {b"user.7.*", b"*.user.8.done", b"*.user.8.*", b"user.*.8.done", b"user.*.user.8.*"}
    assert len(tried) < len(patterns) / 10


async def test_dropping_one_pattern_leaves_the_others_in_force_and_it_can_be_taken_again(server):
    with contextlib.ExitStack() as stack:
        subscriber, publisher = (stack.enter_context(Raw(server.port.number)) for _ in range(2))
        for command in ("PSUBSCRIBE a.*", "PSUBSCRIBE b.*", "PUNSUBSCRIBE a.*"):
            await asyncio.to_thread(subscriber.call, command)
        ticks = server.node.meter  # it is refilled by the tick that also tells the engine of unused patterns
        ticks.to_time = 0
        await until(lambda: ticks.to_time)
        for command in ("PUBLISH a.1 unheard", "PUBLISH b.1 heard"):
            await asyncio.to_thread(publisher.call, command)
        assert (await asyncio.to_thread(subscriber.reply))[2:] == [b"b.1", b"heard"]
        await asyncio.to_thread(subscriber.call, "PSUBSCRIBE a.*")
        await asyncio.to_thread(publisher.call, "PUBLISH a.1 again")
        assert (await asyncio.to_thread(subscriber.reply))[2:] == [b"a.1", b"again"]
