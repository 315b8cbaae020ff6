"""What `make quick` (`pytest --quick`) runs: no cluster, no browser, nothing marked `slow`, and few seeds."""

import os

import pytest

enabled = False

_CLUSTER_FIXTURES = {"resting_cluster", "up", "operator"}


def leaves_out(item):
    """A test's fixtures, parameters and own code say whether it starts a cluster. Mark any other way `slow`."""
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return bool(
        item.get_closest_marker("slow")
        or {"browser", *_CLUSTER_FIXTURES}.intersection(item.fixturenames)
        or any(each in ("cluster", "cluster_url") for each in parameters if isinstance(each, str))
        or "ValkeyCluster" in item.function.__code__.co_names
    )


def forbid(what):
    """Called by whatever starts a cluster or a browser, to catch a test that `leaves_out` has missed."""
    if enabled:
        pytest.fail(f"a test in the quick set starts {what}: mark it `@pytest.mark.slow`")


def seeds(full, few):
    """How many seeds a simulation runs: SIMULATION_SEEDS if that is set, `few` in the quick set, or else `full`."""
    return int(os.environ.get("SIMULATION_SEEDS", few if enabled else full))
