import pytest

import seawall

ALLOW_BLOCK = "[[rules]]\nallow_block = true"


@pytest.fixture
def nodes(start_node, cluster_url):
    return [start_node("--engine", cluster_url, config=ALLOW_BLOCK) for _ in range(2)]


@pytest.fixture
async def a(nodes):
    async with seawall.connect(nodes[0].url) as fabric:
        yield fabric


@pytest.fixture
async def b(nodes):
    async with seawall.connect(nodes[1].url) as fabric:
        yield fabric
