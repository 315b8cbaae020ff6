"""Counts the keys of slots, so that a run can check that it lost none."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from seawall.cluster.inspect.survey import Seen, Survey, keys_by_database
from seawall.cluster.timeouts import TIMEOUT_S
from seawall.errors import StorageError

LEAST_TELLING_KEYS = 10
"""Losing fewer keys than this proves nothing: they may all have expired or been deleted during the step."""


async def count(server: Seen, slots: Sequence[int]) -> Counter[int]:
    """How many keys the server has in each slot, in all its databases."""
    counts = Counter[int]()
    async with server.remote.connected() as connection:
        for database in sorted({0, *keys_by_database(await connection.info("keyspace"))}):
            if database:
                await connection.call("SELECT", database)
            calls = (connection.call("CLUSTER", "COUNTKEYSINSLOT", slot, timeout=TIMEOUT_S) for slot in slots)
            counts.update(dict(zip(slots, await asyncio.gather(*calls), strict=True)))
    return counts


async def check_kept(survey: Survey, before: Mapping[int, int]) -> None:
    """Raises `StorageError` if slots have lost their keys. `before` has each slot's earlier count.

    Valkey deletes all of a slot's keys when it loses the slot, so a loss shows as a slot that is now empty.
    """
    after = Counter[int]()
    for owner, slots in _by_owner(survey, before).items():
        after += await count(owner, slots)
    emptied = [slot for slot, keys in before.items() if keys and not after[slot]]
    if after or sum(before.values()) < LEAST_TELLING_KEYS:
        emptied = [slot for slot in emptied if before[slot] >= LEAST_TELLING_KEYS]
    if emptied:
        others = f" and {len(emptied) - 1:,} more" if emptied[1:] else ""
        raise StorageError(
            f"stopped, as slot {emptied[0]}{others} had {sum(before[slot] for slot in emptied):,} keys before this "
            "step, and none after it. Unless they expired or an application deleted them, they are lost: look for "
            "`dirty slot` in the servers' logs, and restore them from a backup"
        )


def _by_owner(survey: Survey, slots: Iterable[int]) -> dict[Seen, list[int]]:
    owned = defaultdict(list)
    for slot in slots:
        if shard := survey.owner(slot):
            owned[shard.primary].append(slot)
    return owned
