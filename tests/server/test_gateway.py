"""Every protocol enters the node by the gateway."""

import re
from pathlib import Path
from unittest.mock import Mock, call

import pytest

import seawall.server
from seawall.admission.rate.rates import parse_rate
from seawall.engine import contract as ops
from seawall.errors import Denied
from seawall.server.access import Rights
from seawall.server.gateway import Batch, Gateway, Plan
from seawall.server.rate_limits import RateLimits

READ, WRITE = ops.Get(0, [b"m:k"]), ops.Delete(0, [b"m:k"])


def batch_for(rate_limits=None, node=None, **allowed):
    return Batch(Gateway(node, rate_limits, "127.0.0.1:1", Rights("token", allowed)))


def test_no_other_module_of_the_server_submits_to_the_node_or_counts_against_a_rate():
    folder, bypass = Path(seawall.server.__file__).parent, re.compile(r"node\.(read|write)\b|rate_limits\.\w+\(")
    assert [path.name for path in folder.rglob("*.py") if bypass.search(path.read_text())] == ["gateway.py"]


def test_a_plan_with_one_forbidden_operation_adds_nothing():
    batch = batch_for(read=["m"])
    with pytest.raises(Denied):
        batch.add(Plan([READ, WRITE], print))
    assert not batch.ops


def test_a_batch_goes_as_a_write_once_any_operation_writes():
    node = Mock()
    batch = batch_for(node=node, read=["m"], write=["m"])
    for plan in Plan([READ], print), Plan([READ, WRITE], print):
        batch.add(plan)
        batch.submit("read", "written", 1)
    assert node.mock_calls == [call.read([READ], "read", 1), call.write([READ, WRITE], "written", 1)]


def test_a_protocol_that_skips_the_rate_limits_fails():
    batch = batch_for(RateLimits(parse_rate("10/s"), None), read=["m"])
    with pytest.raises(AssertionError):
        batch.add(Plan([READ], print))
    batch.gateway.charge()
    batch.add(Plan([READ], print))


def test_only_a_caller_with_every_right_gets_the_shortcut():
    node = object()
    assert Gateway(node, None, None, Rights("token", {"admin": ["*"]})).shortcut() is node
    assert Gateway(node, None, None, Rights("token", {"read": ["*"], "write": ["*"]})).shortcut() is None
