"""Every protocol enters the node by the gateway."""

import re
from pathlib import Path

import pytest

import seawall.server
from seawall.admission.rate.rates import parse_rate
from seawall.engine import contract as ops
from seawall.errors import Denied
from seawall.server.gateway import Batch, Gateway, Plan
from seawall.server.rate_limits import RateLimits
from seawall.server.rights import Rights
from tests.support.in_process import serving
from tests.support.waiting import until

READ, WRITE = ops.Get(0, [b"m:k"]), ops.Delete(0, [b"m:k"])


@pytest.fixture
async def batch_for(tmp_path):
    async with serving(tmp_path) as server:
        yield lambda limits=None, **allowed: Batch(
            Gateway(server.node, limits, "127.0.0.1:1", Rights("token", allowed))
        )


def test_no_other_module_of_the_server_submits_to_the_node_or_counts_against_a_rate():
    folder, bypass = Path(seawall.server.__file__).parent, re.compile(r"node\.(read|write)\b|rate_limits\.\w+\(")
    assert [path.name for path in folder.rglob("*.py") if bypass.search(path.read_text())] == ["gateway.py"]


async def test_a_plan_with_one_forbidden_operation_adds_nothing(batch_for):
    batch = batch_for(read=["m"])
    with pytest.raises(Denied):
        batch.add(Plan([READ, WRITE], print))
    assert not batch.ops


async def test_a_batch_goes_as_a_write_once_any_operation_writes(batch_for):
    batch, read, written = batch_for(read=["m"], write=["m"]), [], []
    for plan in Plan([READ], print), Plan([READ, WRITE], print):
        batch.add(plan)
        batch.submit(read.append, written.append, 1)
    await until(lambda: written)
    assert (read, written) == ([[[None]]], [[[None], 0]])


async def test_a_protocol_that_skips_the_rate_limits_fails(batch_for):
    batch = batch_for(RateLimits(parse_rate("10/s"), None), read=["m"])
    with pytest.raises(AssertionError):
        batch.add(Plan([READ], print))
    batch.gateway.charge()
    batch.add(Plan([READ], print))
