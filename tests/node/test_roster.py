"""The list of a fabric's receivers says when some are missing from it."""

import pytest

import seawall
from tests.support.in_process import serving
from tests.support.waiting import until


@pytest.mark.slow
async def test_a_live_node_that_does_not_answer_is_listed_in_place_of_its_receivers(tmp_path, standalone_url):
    async with (
        serving(tmp_path, standalone_url) as near,
        serving(tmp_path, standalone_url) as far,
        seawall.connect(f"seawall://127.0.0.1:{near.port.number}") as here,
        seawall.connect(f"seawall://127.0.0.1:{far.port.number}") as there,
        here.topic("t").subscribe(name="near"),
        there.topic("t").subscribe(name="far"),
    ):

        async def lists(*rows):
            return sorted((each.kind, each.name, each.state) for each in await here.receivers()) == list(rows)

        await until(lambda: lists(("topic", "far", "live"), ("topic", "near", "live")))
        far.node.peers.told = lambda message: None  # it hears no question, and its heartbeats go on
        await until(lambda: lists(("node", far.node.engine.node, "slow"), ("topic", "near", "live")))
