from dataclasses import replace

import pytest

from seawall.cluster.inspect.members import Member
from seawall.cluster.supervise import layout
from seawall.cluster.supervise.succession import Witness, awaits_successor, choose_heir

SHARDS = layout.shards(7400)
PRIMARY, REPLICA, OTHER_REPLICA = SHARDS[0]


def view(shards):
    members = {}
    for slot, (primary, *replicas) in enumerate(shards):
        members[primary] = Member(str(primary), primary, None, (range(slot, slot + 1),), False)
        members |= {replica: Member(str(replica), replica, str(primary), (), False) for replica in replicas}
    return members


NEVER_SYNCED = {"master_link_down_since_seconds": "-1"}
BEFORE = Witness(view(SHARDS), {})
AFTER = Witness(view([[REPLICA, OTHER_REPLICA, PRIMARY], *SHARDS[1:]]), {})


def all_but(*dead, say=BEFORE):
    return {endpoint: say for endpoint in BEFORE.view if endpoint not in dead}


def test_a_replica_may_return_at_once():
    assert not awaits_successor(REPLICA, all_but(REPLICA))


def test_a_primary_waits_until_every_server_knows_its_successor():
    assert awaits_successor(PRIMARY, all_but(PRIMARY))
    assert awaits_successor(PRIMARY, all_but(PRIMARY, say=AFTER) | {SHARDS[1][0]: BEFORE})
    assert not awaits_successor(PRIMARY, all_but(PRIMARY, say=AFTER))


def test_a_primary_waits_only_if_a_replica_can_stand():
    assert awaits_successor(PRIMARY, all_but(PRIMARY, REPLICA))
    assert not awaits_successor(PRIMARY, all_but(*SHARDS[0]))
    assert not awaits_successor(PRIMARY, all_but(*SHARDS[0]) | {REPLICA: BEFORE._replace(info=NEVER_SYNCED)})


def test_a_primary_waits_only_if_most_primaries_can_vote():
    assert not awaits_successor(PRIMARY, all_but(PRIMARY, SHARDS[1][0]))
    assert not awaits_successor(PRIMARY, {})


def test_a_silent_server_may_yet_stand_or_vote():
    assert awaits_successor(PRIMARY, all_but(*SHARDS[0]) | {REPLICA: None})
    assert awaits_successor(PRIMARY, all_but(PRIMARY, say=None))


def replica_at(offset, **info):
    return BEFORE._replace(info={"slave_repl_offset": str(offset), "master_replid": "one"} | info)


@pytest.mark.parametrize(
    ("other", "heir"),
    [
        pytest.param(replica_at(9), REPLICA, id="behind"),
        pytest.param(replica_at(11), OTHER_REPLICA, id="ahead"),
        pytest.param(replica_at(11, **NEVER_SYNCED), REPLICA, id="never synced"),
        pytest.param(replica_at(11, master_replid="another"), None, id="from another shard"),
        pytest.param(None, None, id="silent"),
        pytest.param(AFTER, None, id="knows a successor"),
    ],
)
def test_the_heir_is_the_replica_that_is_sure_to_be_furthest_on(other, heir):
    assert choose_heir(PRIMARY, {REPLICA: replica_at(10), OTHER_REPLICA: other}, 30) == heir


def test_no_heir_is_chosen_while_a_replica_is_down():
    assert choose_heir(PRIMARY, {REPLICA: replica_at(10)}, 30) is None


@pytest.mark.parametrize("field", ["master_link_down_since_seconds", "master_last_io_seconds_ago"])
def test_replicas_that_lost_touch_long_before_the_primarys_last_write_are_no_heirs(field):
    running = dict.fromkeys([REPLICA, OTHER_REPLICA], replica_at(10, **{field: "31"}))
    assert choose_heir(PRIMARY, running, 30) is None and choose_heir(PRIMARY, running, 40)


def test_a_replica_that_is_barred_from_failing_over_is_no_heir():
    barred = BEFORE.view | {REPLICA: replace(BEFORE.view[REPLICA], flags=frozenset({"nofailover"}))}
    running = {REPLICA: replica_at(11)._replace(view=barred), OTHER_REPLICA: replica_at(10)._replace(view=barred)}
    assert choose_heir(PRIMARY, running, 30) == OTHER_REPLICA
