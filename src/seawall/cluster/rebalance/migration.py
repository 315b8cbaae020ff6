"""Moves slots from one primary to another, and counts their keys to check that none were lost.

The move is atomic if both servers support that, and otherwise goes key by key.
"""

import asyncio
import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from time import monotonic

from seawall.base.polling import Poll
from seawall.cluster.inspect import health
from seawall.cluster.inspect.survey import Seen, Survey, keys_by_database
from seawall.cluster.remote import TIMEOUT_S, Remote, uninterrupted
from seawall.engine.valkey.net.connection import Argument, Connection, Refused
from seawall.errors import StorageError, Unavailable

KEYS_AT_ONCE = 100
SLOTS_AT_ONCE = 16
"""Each change of a slot's state waits for the disk and the replicas. Slots that move together share those waits."""
LOOK_EVERY_S, SAY_EVERY_S = 0.05, 5.0
LEAST_TELLING_KEYS = 10
"""Losing fewer keys than this proves nothing: they may all have expired or been deleted during the step."""


async def move(source: Seen, target: Seen, slots: range, say: Callable[[str], None]) -> None:
    async with source.remote.connected() as giver, target.remote.connected() as taker:
        if await _has_atomic(giver) and await _has_atomic(taker):
            await _move_atomically(giver, target, slots, say)
            return
    await health.wait_for(health.down, [target.remote])  # a primary that has just started refuses keys for two seconds
    waiting = iter(slots)

    async def work() -> None:
        async with source.remote.connected() as giver, target.remote.connected() as taker:
            for slot in waiting:
                await uninterrupted(_move_by_key(giver, taker, source, target, slot))

    try:
        async with asyncio.TaskGroup() as group:
            for _ in slots[:SLOTS_AT_ONCE]:
                group.create_task(work())
    except* Unavailable as errors:
        raise errors.exceptions[0] from None


async def finish(source: Seen, target: Seen, slot: int) -> None:
    """Finishes a move that was interrupted at any stage. Either the source or the target must own the slot."""
    async with source.remote.connected() as giver, target.remote.connected() as taker:
        await uninterrupted(_move_by_key(giver, taker, source, target, slot))


async def correct_marks(source: Seen, target: Seen, slot: int) -> None:
    """Makes the target's IMPORTING mark, if it has one, name the true source of a move that is to be finished."""
    if any(each.slot == slot and each.source != source.id for each in target.member.moving):
        await mark(target.remote, slot, *(("STABLE",) if target.member.owns(slot) else ("IMPORTING", source.id)))


async def mark(server: Connection | Remote, slot: int, *state: Argument) -> None:
    """Runs CLUSTER SETSLOT. Valkey waits only two seconds for the replicas to get the mark, so this retries."""
    poll = Poll(LOOK_EVERY_S, TIMEOUT_S)
    while True:
        try:
            await server.call("CLUSTER", "SETSLOT", slot, *state, timeout=TIMEOUT_S)
            return
        except Refused as error:
            if error.reply_code != "NOREPLICAS" or not await poll.again():
                raise


async def _has_atomic(connection: Connection) -> bool:
    with contextlib.suppress(Refused):
        await connection.call("CLUSTER", "GETSLOTMIGRATIONS")
        return True
    return False


async def _move_atomically(giver: Connection, target: Seen, slots: range, say: Callable[[str], None]) -> None:
    """Runs CLUSTER MIGRATESLOTS. The servers finish it, or undo it if it stalls, even if this process ends."""
    earlier = {job.get(b"name") for job in await giver.call("CLUSTER", "GETSLOTMIGRATIONS")}
    await giver.call("CLUSTER", "MIGRATESLOTS", "SLOTSRANGE", slots[0], slots[-1], "NODE", target.id, timeout=TIMEOUT_S)
    say_at = monotonic() + SAY_EVERY_S
    while True:
        await asyncio.sleep(LOOK_EVERY_S)
        jobs = await giver.call("CLUSTER", "GETSLOTMIGRATIONS", timeout=TIMEOUT_S)
        job = next((job for job in jobs if job.get(b"name") not in earlier), None)
        state = job.get(b"state", b"") if job else b""
        if not job or state in (b"", b"success"):  # the caller checks that the slots have arrived
            return
        if state in (b"failed", b"cancelled"):
            cause = (job.get(b"message") or state).decode(errors="replace")
            raise Unavailable(f"Valkey at {giver.endpoint} kept its slots: {cause}")
        if monotonic() >= say_at:
            say_at += SAY_EVERY_S
            say(f"  Valkey is at the stage {state.decode(errors='replace')}")


async def _move_by_key(giver: Connection, taker: Connection, source: Seen, target: Seen, slot: int) -> None:
    if not target.member.owns(slot):
        await mark(taker, slot, "IMPORTING", source.id)
    if source.member.owns(slot):
        await mark(giver, slot, "MIGRATING", target.id)
    login = source.remote.address
    auth = () if login.password is None else ("AUTH2", login.user, login.password)
    # From Valkey 9 a cluster may have several databases, and each of these commands sees only one.
    databases = sorted({0, *keys_by_database(await giver.info("keyspace", timeout=TIMEOUT_S))}, reverse=True)
    for database in databases:
        if len(databases) > 1:
            await giver.call("SELECT", database, timeout=TIMEOUT_S)
        while keys := await giver.call("CLUSTER", "GETKEYSINSLOT", slot, KEYS_AT_ONCE, timeout=TIMEOUT_S):
            where = *target.remote.endpoint, "", database, int(1000 * TIMEOUT_S)
            await giver.call("MIGRATE", *where, "REPLACE", *auth, "KEYS", *keys, timeout=2 * TIMEOUT_S)
    await mark(taker, slot, "NODE", target.id)
    try:
        await mark(giver, slot, "NODE", target.id)
    except Refused:
        if (await giver.info("replication"))["role"] == "master":  # otherwise it gave its last slot, and is a replica
            raise


async def count_keys(server: Seen, slots: Sequence[int]) -> Counter[int]:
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
        after += await count_keys(owner, slots)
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
