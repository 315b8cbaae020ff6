"""What has given way is shown to operators, on both engines."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.http import get
from tests.support.processes import ValkeyProcess
from tests.support.raw import Raw

COUNTS = "evicted_keys", "evicted_topics", "evicted_history_events", "evicted_spool_events", "refused_full"


@pytest.fixture(params=["embedded", "valkey"])
def small_node(request, start_node, tmp_path):
    if request.param == "embedded":
        yield start_node("--max-memory", "8MiB")
        return
    with ValkeyProcess(tmp_path, "--appendonly", "yes", "--appendfsync", "always", "--maxmemory", "16mb") as valkey:
        yield start_node("--engine", valkey.url, "--copies", 1)


def test_info_and_metrics_count_evictions_and_refused_writes(small_node):
    with Raw(small_node.port) as raw:
        assert any(str(raw.call(["SET", f"k{n}", bytes(400_000)])).startswith("OOM") for n in range(1000))
        stats = dict(line.split(":") for line in raw.call("INFO stats").decode().splitlines()[1:])
    assert tuple(stats) == COUNTS and stats["refused_full"] == "1"
    families = text_string_to_metric_families(get(small_node.http_port, "/metrics")[1].decode())
    counters = {family.name: family.samples[0].value for family in families if family.type == "counter"}
    assert {name: counters[f"seawall_engine_{name}"] for name in COUNTS} == {name: int(stats[name]) for name in COUNTS}
