"""What a run makes of the reservations that earlier runs stored."""

import pytest

from seawall.cluster import topology
from seawall.cluster.inspect.measuring import Load
from seawall.cluster.inspect.members import Member
from seawall.cluster.inspect.survey import Seen, Survey
from seawall.cluster.placement.slots import first_ranges
from seawall.cluster.placement.steps import MoveSlots, Swap
from seawall.cluster.rebalance.proposal import propose
from seawall.cluster.rebalance.situation import Situation
from seawall.cluster.remote import Remote
from seawall.cluster.supervise.label import Label
from seawall.cluster.topology import Reservation
from seawall.engine.valkey.net.address import Address, Endpoint
from seawall.errors import Invalid
from tests.cluster.operator import ADDRESSES

A, B, C, D = ADDRESSES.values()
EVEN = "ab", "bc", "ca"


def situation(shards, stored, reserve=(), unreserve=(), draining=(), count=None):
    """Each shard is its hosts, the primary's first."""
    servers = []
    for number, (hosts, slots) in enumerate(zip(shards, first_ranges(len(shards)), strict=True)):
        for copy, host in enumerate(hosts):
            endpoint = Endpoint(ADDRESSES[host], 7400 + number)
            role = (f"{number}.0", ()) if copy else (None, (slots,))
            member = Member(f"{number}.{copy}", endpoint, *role, False)
            label = Label(host, "", 7400, "", 2)
            servers.append(Seen(member, Remote(endpoint, Address(())), host, {"role": "any"}, label))
    survey, requested = Survey(servers, dict.fromkeys("abc", "")), topology.load(None, shards=count, reserve=reserve)
    found = Situation(survey, [Load()] * len(shards), requested, draining=frozenset(draining))
    return found.with_stored(stored, [topology.subject(text) for text in unreserve])


def test_a_run_that_is_given_none_does_not_undo_them():
    shards = "ab", "ac", "ab", "ac", "ba", "ca", "bc", "bc", "cb"
    given = situation(shards, None, [f"shard:{number}=a" for number in range(4)])
    assert not propose(given).steps and propose(given).changes_reservations
    later = propose(situation(shards, given.to_store()))
    assert not later.steps and not later.changes_reservations
    assert any(isinstance(step, Swap) for step in propose(situation(shards, None)).steps)


def test_they_add_up_and_one_that_is_given_again_has_its_new_host():
    stored = [Reservation(A, slot=0), Reservation(C, slot=16383)]
    found = situation(EVEN, stored, ["shard:0=b", "slot:6000=a"])
    assert set(found.to_store()) == {Reservation(B, slot=0), Reservation(A, slot=6000), stored[1]}
    assert found.pins() == {0: "b", 1: "a", 2: "c"}


def test_one_that_conflicts_with_a_stored_one_is_refused_until_that_is_ended():
    stored = [Reservation(A, slot=1), Reservation(A, slot=2), Reservation(C, slot=16383)]
    with pytest.raises(Invalid, match=r"(?s)slot 5 is for b and slot 1 for a.*--unreserve"):
        propose(situation(EVEN, stored, ["slot:5=b"]))
    assert situation(EVEN, stored, ["slot:5=b"], ["shard:0"]).pins() == {0: "b", 2: "c"}
    found = situation(EVEN, stored, unreserve=["slot:1", "key:k"])
    assert found.to_store() == stored[1:] and found.stored.remarks == ["No reservation is stored for the key 'k'"]


@pytest.mark.parametrize(
    ("second", "draining", "cause"),
    [
        (Reservation(D, slot=6000), "", "is not in the cluster"),
        (Reservation(B, slot=6000), "b", "is leaving"),
        (Reservation(B, slot=1), "", "its shard for a"),
    ],
)
def test_one_that_cannot_hold_is_kept_and_stops_no_run(second, draining, cause):
    found = situation(EVEN, stored := [Reservation(A, slot=0), second], draining=draining)
    (remark,) = found.stored.remarks
    assert cause in remark and found.pins() == {0: "a"} and found.to_store() == stored
    assert not propose(found).blocked


def test_a_new_shards_is_stored_once_it_has_slots():
    found = situation(EVEN, None, ["shard:3=b"], count=4)
    steps = propose(found).steps
    gained = [slot for step in steps if isinstance(step, MoveSlots) and step.new == 3 for slot in step.slots]
    assert found.to_store() == [] and found.to_store(steps) == [Reservation(B, slot=min(gained))]
