"""What a run does about each way in which a slot can be left marked. The shard a owns the slot."""

import pytest

from seawall import Invalid
from seawall.cluster.inspect.members import Member, OpenSlot
from seawall.cluster.inspect.survey import Seen, Survey
from seawall.cluster.placement.slots import first_ranges
from seawall.cluster.rebalance.open_slots import closing
from seawall.cluster.remote import Remote
from seawall.engine.valkey.net.address import Address, Endpoint

SLOT = 7


def survey_with(marks="", epochs=(1, 2, 3)):
    """A mark is like `a>b`, for MIGRATING on a, or `b<a`, for IMPORTING on b."""
    servers = []
    for name, slots, epoch in zip("abc", first_ranges(3), epochs, strict=True):
        own = (mark for mark in marks.split() if mark[0] == name)
        moving = tuple(OpenSlot(SLOT, *((name, other) if way == ">" else (other, name))) for _, way, other in own)
        member = Member(name, Endpoint(name, 1), None, (slots,), False, moving=moving, epoch=epoch)
        servers.append(Seen(member, Remote(member.endpoint, Address(())), name, {"role": "master"}))
    for server in servers:
        server.view = {other.id: other.member for other in servers}
    return Survey(servers, {})


def planned(marks, have_keys):
    survey = survey_with(marks)
    _, stale, move = closing(survey, SLOT, [survey.servers[name] for name in have_keys])
    return "".join(server.id for server in stale), "".join(server.id for server in move or ())


@pytest.mark.parametrize(
    ("marks", "have_keys", "cleared", "moved"),
    [
        ("a>b b<a", "ab", "", "ab"),
        ("a>b", "a", "", "ab"),
        ("b<a", "a", "b", ""),
        ("b<a", "ab", "", "ab"),
        ("b<c", "a", "b", ""),
        ("a>b b<a c<a", "ab", "c", "ab"),
        ("a>b b<c", "ab", "", "ab"),
        ("b<a c<a", "ac", "b", "ac"),
        ("b>a", "a", "b", ""),
        ("b>a", "ab", "", "ba"),
        ("a>x", "a", "a", ""),
    ],
)
def test_at_most_one_move_is_finished_and_every_other_mark_is_cleared(marks, have_keys, cleared, moved):
    assert planned(marks, have_keys) == (cleared, moved)


@pytest.mark.parametrize(("marks", "have_keys"), [("b<c", "ab"), ("b<a c<a", "bc"), ("a>b c<a", "c")])
def test_keys_that_no_single_move_accounts_for_stop_the_run(marks, have_keys):
    with pytest.raises(Invalid, match="valkey-cli --cluster fix"):
        planned(marks, have_keys)


def test_a_move_waits_until_the_targets_claim_is_sure_to_win():
    assert survey_with().epochs_unsettled("a", "b") is None
    assert "the same epoch" in survey_with(epochs=(3, 2, 3)).epochs_unsettled("a", "b")
    behind = survey_with(epochs=(4, 2, 3))
    behind.servers["b"].view = survey_with().servers["b"].view
    assert "has yet to hear" in behind.epochs_unsettled("a", "b")
