"""Carries out steps on a running cluster. Each begins on a settled cluster, and returns once that has settled again."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Mapping, Sequence
from itertools import count
from time import monotonic

from seawall.cluster import forming, migration
from seawall.cluster.placement import steps
from seawall.cluster.survey import Group, Seen, Survey, Surveyor, for_each
from seawall.engine.valkey.address import Endpoint
from seawall.engine.valkey.connection import Refused
from seawall.errors import Invalid, Unavailable
from seawall.wire.quantities import format_size

PATIENCE = 60.0
"""For anything but the copying of data, which takes as long as it takes."""
FAILOVER_SECONDS, FAILOVER_TRIES = 6.0, 8
"""A replica gives up after five seconds, and for two node timeouts after one election, a shard may get no votes."""
LOOK_EVERY, SAY_EVERY = 0.05, 5.0


class Changed(Unavailable):
    """The cluster is no longer as the steps supposed."""


class Actions:
    def __init__(self, surveyor: Surveyor, say: Callable[[str], None]) -> None:
        self._surveyor, self._say = surveyor, say
        self._ids: dict[int, set[str]] = {}
        self._newcomers: Sequence[Seen] = ()

    survey: Survey

    async def settle(self, wanted: Callable[[Survey], str | None] = lambda survey: None) -> Survey:
        async def complaint() -> str | None:
            self.survey = await self._surveyor.survey()
            return wanted(self.survey) or self.survey.unsettled()

        await self._until(complaint)
        return self.survey

    def begin(self, groups: Mapping[int, Group], newcomers: Sequence[Seen]) -> None:
        self._ids = {number: {server.id for server in group.servers} for number, group in groups.items()}
        self._newcomers = newcomers

    async def do(self, step: steps.Step) -> None:
        before = _roles(self.survey)
        if _roles(await self.settle()) != before:
            raise Changed("a server has come, gone or failed over meanwhile")
        match step:
            case steps.Swap(shard, _, new):
                await self._swap(shard, new)
            case steps.Rehome():
                await self._rehome(step)
            case steps.Create(shard, place):
                self._ids[shard] = {(await self._free_server(place.primary)).id}
                for host in place.replicas:
                    await self._add(shard, host, None)
            case steps.Disband(shard):
                await self._disband(shard)
            case steps.MoveSlots(slots, old, new):
                await self._move_slots(slots, old, new)
            case steps.Join(server):
                await self._join(next(each for each in self._newcomers if str(each.remote) == server))
            case steps.Dismiss(id, _) if id in self.survey.servers:
                await self._dismiss(self.survey.servers[id])

    async def finish_open_slots(self) -> None:
        for slot, source, target in self.survey.open_slots:
            if (giver := self.survey.group_of([source])) and (taker := self.survey.group_of([target])):
                self._say(f"Finishing the move of slot {slot}, which was interrupted")
                await migration.finish(giver.primary, taker.primary, slot)
                await self.settle()

    def _group(self, shard: int) -> Group:
        if not (group := self.survey.group_of(self._ids[shard])):
            raise Changed(f"shard {shard} has gone")
        return group

    def _replica(self, shard: int, host: str) -> Seen:
        for server in self._group(shard).replicas:
            if server.up and server.host == host:
                return server
        raise Changed(f"shard {shard} has no replica on {host}")

    async def _swap(self, shard: int, host: str) -> None:
        """The primary pauses its writes until the replica has them all, so none is lost."""
        heir = self._replica(shard, host)
        await self._caught_up(self._group(shard))
        for _ in range(FAILOVER_TRIES):
            await heir.remote.call("CLUSTER", "FAILOVER")
            deadline = monotonic() + FAILOVER_SECONDS
            while monotonic() < deadline:
                if (await heir.remote.info("replication"))["role"] == "master":
                    await self.settle(lambda survey: _not_following(survey, self._ids[shard] - {heir.id}, heir))
                    return
                await asyncio.sleep(LOOK_EVERY)
            self._say(f"  {heir} was not elected: asking again")
        raise Unavailable(f"{heir} was not elected: see its log")

    async def _rehome(self, step: steps.Rehome) -> None:
        if step.new:
            await self._add(step.shard, step.new, step.donor)
        if step.heir:
            await self._swap(step.shard, step.heir)
        if step.old:
            await self._caught_up(self._group(step.shard))
            leaving = self._replica(step.shard, step.old)
            self._ids[step.shard].discard(leaving.id)
            await self._release(leaving)

    async def _add(self, shard: int, host: str, donor: int | None) -> None:
        server = await self._free_server(host) if donor is None else self._replica(donor, host)
        primary, size = self._group(shard).primary, self._group(shard).size
        if 0 < (most := server.number("maxmemory")) < size:
            raise Invalid(f"shard {shard} holds {format_size(size)}, and {server} has room for {format_size(most)}")
        await server.remote.call("CLUSTER", "REPLICATE", primary.id, timeout=PATIENCE)
        for ids in self._ids.values():
            ids.discard(server.id)
        self._ids[shard].add(server.id)
        await self.settle(lambda survey: _not_following(survey, {server.id}, primary))

    async def _free_server(self, host: str) -> Seen:
        taken = set().union(*self._ids.values())
        for server in self.survey.idle(host):
            if server.id not in taken:
                return server
        there = self.survey.labelled(host) or next((s for s in self._newcomers if s.host == host and s.label), None)
        if not (there and there.label):
            raise Changed(f"{host} has no idle server")
        members = {
            server.remote.endpoint for server in self.survey.servers.values() if server not in self.survey.ghosts
        }
        endpoints = (Endpoint(there.remote.endpoint.host, port) for port in count(there.label.first_port))
        remote = self._surveyor.remote(next(endpoint for endpoint in endpoints if endpoint not in members))
        spares: list[Seen] = []

        async def complaint() -> str | None:
            spares.append(spare := await self._surveyor.ask(remote))
            return None if spare.label and is_empty(spare) else f"{remote} is not the spare server of {host}"

        await self._until(complaint)
        return await self._join(spares[-1])

    async def _join(self, server: Seen) -> Seen:
        others = [shard.primary for shard in self.survey.shards] + [s for s in self.survey.live if not s.member.slots]
        await forming.introduce(server.remote, [other.remote for other in others if other.id != server.id])
        return await self._joined(server)

    async def _joined(self, server: Seen) -> Seen:
        def unknown(survey: Survey) -> str | None:
            view = survey.servers[server.id].view if server.id in survey.servers else {}
            met = all(other.id in view and not view[other.id].doubted for other in survey.live)
            return None if met else f"{server} has yet to meet the others"

        return (await self.settle(unknown)).servers[server.id]

    async def _release(self, server: Seen) -> None:
        """A host that starts its own servers gets it back. Any other server stays in the cluster, idle."""
        if server.label:
            await self._dismiss(server)
            return

        async def rejoin() -> None:
            await _reset(server, "SOFT")
            await forming.introduce(server.remote, [other.remote for other in self.survey.live if other is not server])

        await migration.uninterrupted(rejoin())
        await self._joined(server)

    async def _dismiss(self, server: Seen) -> None:
        if server.member.slots or (server.up and any(s.member.primary == server.id for s in self.survey.live)):
            raise Changed(f"{server} is a primary")

        async def forget(other: Seen) -> None:
            with contextlib.suppress(Refused):  # it has heard from another
                await other.remote.call("CLUSTER", "FORGET", server.id)

        async def dismiss() -> None:
            if server.up:
                await _reset(server, "HARD")
            await for_each(forget, [other for other in self.survey.live if other is not server])

        await migration.uninterrupted(dismiss())
        await self.settle(lambda survey: f"{server} is not yet forgotten" if server.id in survey.servers else None)

    async def _disband(self, shard: int) -> None:
        """With Valkey's own migration on, its servers have become replicas of the shard that took its last slot."""
        ids = self._ids.pop(shard)
        if any(server.member.slots for server in self.survey.live if server.id in ids):
            raise Changed(f"shard {shard} still has slots")
        while left := [s for s in self.survey.live if s.id in ids and (s.member.primary or s.label)]:
            await self._release(server := max(left, key=lambda each: bool(each.member.primary)))
            ids.discard(server.id)

    async def _move_slots(self, slots: range, old: int, new: int) -> None:
        source, target = self._group(old), self._group(new)
        for group in (source, target):
            await self._caught_up(group)
        await migration.move(source.primary, target.primary, slots)

        def not_moved(survey: Survey) -> str | None:
            taker = survey.group_of([target.primary.id])
            return None if taker and set(slots) <= set(taker.slots) else f"{target.primary} does not have the slots yet"

        await self.settle(not_moved)
        await self._caught_up(self._group(new))

    async def _caught_up(self, group: Group) -> None:
        """Until each replica that is up has all that the primary has now."""
        offset = int((await group.primary.remote.info("replication"))["master_repl_offset"])

        async def complaint() -> str | None:
            for replica in filter(lambda server: server.up, group.replicas):
                info = await replica.remote.info("replication")
                if info.get("master_link_status") != "up" or int(info["slave_repl_offset"]) < offset:
                    return f"{replica} is behind its primary"
            return None

        await self._until(complaint)

    async def _until(self, complaint: Callable[[], Awaitable[str | None]]) -> None:
        began = said_at = busy_at = monotonic()
        while True:
            try:
                if not (cause := await complaint()):
                    return
            except Unavailable as error:
                if not hasattr(self, "survey"):
                    raise
                cause = str(error)
            now = monotonic()
            if any(server.migrating or server.number("master_sync_in_progress") for server in self.survey.live):
                busy_at = now
            if now - busy_at > PATIENCE:
                raise Unavailable(f"gave up after {now - began:.0f} s, as {cause}")
            if now - said_at > (SAY_EVERY if said_at > began else 2):
                said_at = now
                self._say(f"  waiting, as {cause}")
            await asyncio.sleep(min(max(LOOK_EVERY, (now - began) / 10), 1))


def is_empty(server: Seen) -> bool:
    """Whether it knows no other, and holds nothing."""
    return len(server.view) == 1 and not server.member.slots and not Group(server, []).keys


async def _reset(server: Seen, how: str) -> None:
    """A server that holds keys as a primary refuses. One that does not has none left, but for those in its files."""
    await server.remote.call("CLUSTER", "RESET", how, timeout=PATIENCE)
    with contextlib.suppress(Refused):
        await server.remote.call("FLUSHALL", timeout=PATIENCE)


def _roles(survey: Survey) -> set[tuple[str, str | None]]:
    return {(server.id, server.member.primary) for server in survey.live}


def _not_following(survey: Survey, ids: set[str], primary: Seen) -> str | None:
    for server in survey.live:
        if server.id in ids and server.member.primary != primary.id:
            return f"{server} has yet to follow {primary}"
    return None
