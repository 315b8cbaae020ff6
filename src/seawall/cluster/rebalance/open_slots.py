"""Decides what to do about the marks that an interrupted key-by-key move leaves on slots. It does no I/O.

The order matters. When a Valkey primary is IMPORTING a slot, and hears news from a source that does not claim that
slot, it concludes that it missed the end of the move. It takes the slot under a new epoch, and the true owner deletes
the slot's keys. Any change to the source's slots or epoch is such news. So before any slot moves, each IMPORTING mark
must either name the slot's owner or be gone, and no slot may have two.
"""

from collections.abc import Collection
from typing import NamedTuple

from seawall.cluster.inspect.survey import Seen, Survey
from seawall.errors import Invalid


class Closing(NamedTuple):
    """How to close one open slot."""

    slot: int
    stale: list[Seen]
    """The primaries whose marks belong to no real move, and must be cleared."""
    move: tuple[Seen, Seen] | None
    """The source and the target, if there is a move to finish."""


def involved(survey: Survey, slot: int) -> list[Seen]:
    """The primaries that may have keys of the slot: its owner, and those that its marks are on or name."""
    ids = {id for mark in survey.open_slots if mark.slot == slot for id in (mark.source, mark.target)}
    groups = [survey.owner(slot), *(survey.group_of([id]) for id in sorted(ids))]
    return list(dict.fromkeys(group.primary for group in groups if group))


def closing(survey: Survey, slot: int, have_keys: Collection[Seen]) -> Closing:
    """Decides how to close a slot. Raises `Invalid` if no way is safe.

    `have_keys` has the servers from `involved` that hold keys of the slot.
    """

    def primary(id: str) -> Seen | None:
        return group.primary if (group := survey.group_of([id])) else None

    owner = shard.primary if (shard := survey.owner(slot)) else None
    marks = {
        server: (primary(mark.source), primary(mark.target))
        for server in survey.live
        for mark in server.member.moving
        if mark.slot == slot and not server.member.primary
    }
    strays = [server for server in have_keys if server is not owner]
    moves = {
        (source, target)
        for server, (source, target) in marks.items()
        # The owner sends clients to the target that it names. Any other mark matters only if keys depend on it.
        if source and target and source is not target and owner in (source, target)
        if server is owner is source or server in strays
    }
    if len(moves) > 1 or any(all(stray not in move for move in moves) for stray in strays):
        raise Invalid(
            f"{strays[0]} has keys of slot {slot}, which is neither its own nor being moved to it alone: "
            "run `valkey-cli --cluster fix`"
        )
    move = moves.pop() if moves else None
    return Closing(slot, [server for server in marks if server not in (move or ())], move)
