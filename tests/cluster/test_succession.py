from seawall.cluster import layout
from seawall.cluster.members import Member
from seawall.cluster.succession import Witness, awaits_successor

SHARDS = layout.shards(7400)
PRIMARY, REPLICA, OTHER_REPLICA = SHARDS[0]


def view(shards):
    members = {}
    for slot, (primary, *replicas) in enumerate(shards):
        members[primary] = Member(str(primary), primary, None, (range(slot, slot + 1),), False)
        members |= {replica: Member(str(replica), replica, str(primary), (), False) for replica in replicas}
    return members


BEFORE = Witness(view(SHARDS), has_synced=True)
AFTER = Witness(view([[REPLICA, OTHER_REPLICA, PRIMARY], *SHARDS[1:]]), has_synced=True)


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
    assert not awaits_successor(PRIMARY, all_but(*SHARDS[0]) | {REPLICA: BEFORE._replace(has_synced=False)})


def test_a_primary_waits_only_if_most_primaries_can_vote():
    assert not awaits_successor(PRIMARY, all_but(PRIMARY, SHARDS[1][0]))
    assert not awaits_successor(PRIMARY, {})


def test_a_silent_server_may_yet_stand_or_vote():
    assert awaits_successor(PRIMARY, all_but(*SHARDS[0]) | {REPLICA: None})
    assert awaits_successor(PRIMARY, all_but(PRIMARY, say=None))
