"""Keeps reservations in the cluster, so that a run which is not given them still honours them.

They are one key, which is written only once there is a reservation. Shards' numbers shift, and hosts' names depend on
what a run is told, so a stored reservation has a key or a slot, and its host's address.
"""

import contextlib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from seawall.cluster.inspect.survey import Survey
from seawall.cluster.remote import Remote
from seawall.cluster.topology import Reservation
from seawall.engine.valkey.net.connection import Argument, Refused
from seawall.engine.valkey.partitions import slot_of
from seawall.errors import Denied, Invalid, StorageError, Unavailable

KEY = "seawall:reservations"
SLOT = slot_of(KEY.encode())
MAX_STORED = 10_000


class Stored(NamedTuple):
    """What a run makes of the stored reservations."""

    kept: Sequence[Reservation] = ()
    """Those that it neither ends nor replaces, as they are stored."""
    in_force: Sequence[Reservation] = ()
    """Those of them that can be honoured, with their hosts' names."""
    remarks: Sequence[str] = ()
    found: Sequence[Reservation] | None = None
    """All that were there, or `None` if the key was not."""


def as_stored(
    given: Iterable[Reservation], first_slots: Mapping[int, int], addresses: Mapping[str, str]
) -> list[Reservation]:
    """`first_slots` has the lowest of each shard, which it is the last to give away. One with none yet is left out."""
    stored = []
    for each in given:
        each = replace(each, host=addresses.get(each.host, each.host))
        if each.shard is None:
            stored.append(each)
        elif each.shard in first_slots:
            stored.append(Reservation(each.host, slot=first_slots[each.shard]))
    return list(dict.fromkeys(stored))


def sift(
    found: Sequence[Reservation] | None,
    given: Iterable[Reservation],
    ending: Iterable[Reservation],
    shard_of: Callable[[Reservation], int | None],
    names: Mapping[str, str],
) -> Stored:
    """`given` are as they would be stored. `names` has the hosts that may have primaries, by address and by name."""
    replaced = {each.subject for each in given}
    kept = [each for each in found or () if each.subject not in replaced]
    remarks = []
    for end in ending:
        ended = {each for each in kept if (each.subject == end if end.shard is None else shard_of(each) == end.shard)}
        kept = [each for each in kept if each not in ended]
        if not ended and end not in replaced:
            remarks.append(f"No reservation is stored for {end}")
    in_force, hosts = [], dict[int, str]()
    for each in kept:
        if not (host := names.get(each.host)):
            cause = "which is leaving or is not in the cluster"
        elif (shard := shard_of(each)) is None:
            cause = "and no shard has it"
        elif hosts.setdefault(shard, host) != host:
            cause = f"and its shard for {hosts[shard]}"
        else:
            in_force.append(replace(each, host=host))
            continue
        remarks.append(f"Passing over {each.what}, until --unreserve ends it: it is for {each.host}, {cause}")
    return Stored(kept, in_force, remarks, found)


async def read(survey: Survey) -> list[Reservation] | None:
    """`None` if none was ever stored."""
    if not (shard := survey.owner(SLOT)) or (stored := await _call(shard.primary.remote, "read", "GET", KEY)) is None:
        return None
    with contextlib.suppress(ValueError, RecursionError, msgspec.ValidationError):
        found = msgspec.convert(json.loads(stored), list[Reservation])
        if all(each.pinned_slot() is not None for each in found):
            return found
    raise StorageError(f"the key {KEY} holds no reservations that this Seawall can read: delete it")


async def write(primary: Remote, reservations: Sequence[Reservation], only_if_absent: bool = False) -> None:
    """`primary` is that of `SLOT`. The standard library's JSON can spell a key that is not UTF-8."""
    if len(reservations) > MAX_STORED:
        raise Invalid(f"a cluster may have {MAX_STORED:,} reservations, and this would have {len(reservations):,}")
    text = json.dumps(msgspec.to_builtins(reservations))
    await _call(primary, "store", "SET", KEY, text, *["NX"] * only_if_absent)


async def _call(primary: Remote, verb: str, *command: Argument) -> bytes | None:
    try:
        reply: bytes | None = await primary.call(*command)
    except Unavailable as error:
        kind = Denied if isinstance(error, Refused) and error.reply_code == "NOPERM" else Unavailable
        raise kind(f"cannot {verb} the cluster's reservations, in the key {KEY}: {error}") from None
    return reply
