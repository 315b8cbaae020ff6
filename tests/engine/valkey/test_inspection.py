"""Matching the replicas in a primary's INFO with the members of its cluster."""

import pytest

from seawall.engine.valkey.net.address import Endpoint
from seawall.engine.valkey.shards.inspection import Candidates

LISTED = [Endpoint("10.0.0.2", 7000), Endpoint("c.example", 7000)]
BEHIND_NAT = [Endpoint("172.17.0.2", 6379), Endpoint("172.17.0.3", 6379)]


@pytest.mark.parametrize(
    ("flags", "connected", "expected"),
    [
        ("slave", LISTED, [True, True]),
        ("slave,nofailover", LISTED, [True, False]),
        ("slave", BEHIND_NAT, [True, True]),
        ("slave,nofailover", BEHIND_NAT, [False, False]),
        ("slave,nofailover", [BEHIND_NAT[0], LISTED[1]], [True, False]),
        ("slave", [*LISTED, Endpoint("10.0.0.9", 0)], [True, True, False]),
    ],
)
def test_a_replica_counts_only_if_it_must_be_a_member_that_may_stand(flags, connected, expected):
    candidates = Candidates(
        b"a1 10.0.0.1:7000@17000 myself,master - 0 0 1 connected 0-16383\n"
        b"b2 10.0.0.2:7000@17000 slave a1 0 0 1 connected\n"
        b"c3 10.0.0.3:7000@17000,c.example %b a1 0 0 1 connected\n" % flags.encode()
    )
    assert [not candidates.why_no_copy(replica, connected) for replica in connected] == expected
