"""A running cluster as its servers describe it: who is where, who holds what, and whether it has settled."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import TypeVar

from seawall.cluster import label, members
from seawall.cluster.label import Label
from seawall.cluster.members import Member, OpenSlot
from seawall.cluster.placement.model import SLOTS, Place
from seawall.cluster.remote import Remote
from seawall.engine.valkey.address import Address, Endpoint
from seawall.engine.valkey.connection import Refused
from seawall.errors import Denied, Invalid, Unavailable
from seawall.wire.quantities import format_size

T = TypeVar("T")
R = TypeVar("R")

AT_ONCE = 64
_TAKE_OVER = " (if it is gone for good and no replica stands, send one CLUSTER FAILOVER FORCE)"
_ENDED = (b"success", b"failed", b"cancelled")


@dataclass(eq=False)
class Seen:
    """One server. What it says of itself counts, and for one that is down, what another says."""

    member: Member
    remote: Remote
    host: str = ""
    info: dict[str, str] = field(default_factory=dict)
    label: Label | None = None
    view: dict[str, Member] = field(default_factory=dict)
    migrating: bool = False

    def __str__(self) -> str:
        if "noaddr" in self.member.flags:
            return f"{self.id[:8]} (which has no address)"
        return f"{self.remote} on {self.host}" if self.host not in ("", self.remote.endpoint.host) else str(self.remote)

    @property
    def id(self) -> str:
        return self.member.id

    @property
    def up(self) -> bool:
        return bool(self.info)

    @property
    def syncing(self) -> bool:
        """Whether it is up, and has yet to get its data."""
        return self.info.get("master_link_status") == "down" or self.info.get("loading") == "1"

    @property
    def works(self) -> bool:
        return self.up and not self.syncing

    def number(self, name: str) -> int:
        return int(self.info.get(name, 0))


@dataclass(eq=False)
class Group:
    """A primary, and those that follow it."""

    primary: Seen
    replicas: list[Seen]

    @property
    def servers(self) -> list[Seen]:
        return [self.primary, *self.replicas]

    @cached_property
    def slots(self) -> list[int]:
        return list(chain.from_iterable(self.primary.member.slots))

    @property
    def place(self) -> Place:
        """Of the copies that work."""
        return Place(self.primary.host, tuple(sorted(s.host for s in self.replicas if s.works)))

    @property
    def keys(self) -> int:
        spaces = (value for name, value in self.primary.info.items() if name[:2] == "db" and name[2:].isdigit())
        return sum(int(value.partition(",")[0].removeprefix("keys=")) for value in spaces)

    @property
    def size(self) -> int:
        return self.primary.number("used_memory_dataset")

    def lag(self, replica: Seen) -> int:
        """In bytes."""
        return max(0, self.primary.number("master_repl_offset") - replica.number("slave_repl_offset"))


class Survey:
    def __init__(self, servers: Sequence[Seen], zones: dict[str, str]) -> None:
        self.servers, self.zones = {server.id: server for server in servers}, zones
        groups = {server.id: Group(server, []) for server in servers if not server.member.primary}
        for server in servers:
            if server.member.primary in groups:
                groups[server.member.primary].replicas.append(server)
        # By the middle slot, so that moving a few does not change the numbers.
        self.shards = sorted((g for g in groups.values() if g.slots), key=lambda g: g.slots[len(g.slots) // 2])
        self.slotless = [group for group in groups.values() if not group.slots and group.primary.up]
        self.ghosts = [server for server in servers if "noaddr" in server.member.flags and not server.member.slots]

    @property
    def live(self) -> list[Seen]:
        return [server for server in self.servers.values() if server.up]

    @property
    def down_hosts(self) -> list[str]:
        return sorted(self.zones.keys() - {server.host for server in self.live})

    @property
    def uncovered(self) -> int:
        return SLOTS - len(set[int]().union(*(shard.slots for shard in self.shards)))

    @property
    def open_slots(self) -> list[OpenSlot]:
        return sorted({slot for server in self.live if not server.member.primary for slot in server.member.moving})

    def idle(self, host: str) -> list[Seen]:
        return [group.primary for group in self.slotless if group.primary.host == host and not group.replicas]

    def labelled(self, host: str) -> Seen | None:
        """A server there, if the host starts servers as they are needed."""
        return next((server for server in self.live if server.host == host and server.label), None)

    def owner(self, slot: int) -> Group | None:
        return next((shard for shard in self.shards if any(slot in span for span in shard.primary.member.slots)), None)

    def group_of(self, ids: Iterable[str]) -> Group | None:
        wanted = set(ids)
        return next((g for g in (*self.shards, *self.slotless) if any(s.id in wanted for s in g.servers)), None)

    def unsettled(self, leaving: Collection[str] = ()) -> str | None:
        """What is under way, if anything is."""
        for number, shard in enumerate(self.shards):
            if not shard.primary.up:
                return f"the primary of shard {number}, {shard.primary}, is down and has not been replaced" + _TAKE_OVER
        for server in self.live:
            if server.syncing and server.host not in leaving:
                return (
                    f"{server} has {format_size(server.number('master_sync_read_bytes'))} of its data, and no more yet"
                )
            if server.migrating:
                return f"{server} is moving slots"
            if server.member.primary and self.group_of([server.id]) is None:
                return f"{server} has yet to find its primary"
        if sum(len(shard.slots) for shard in self.shards) + self.uncovered != SLOTS:
            return "two primaries claim the same slots"
        for voter in (shard.primary for shard in self.shards):
            for server in self.live:
                seen = voter.view.get(server.id)
                if (
                    not seen
                    or seen.doubted
                    or (seen.primary, seen.slots) != (server.member.primary, server.member.slots)
                ):
                    return f"{voter} has yet to hear what {server} does"
        return None


class Surveyor:
    def __init__(self, address: Address, named: dict[str, tuple[str, str]]) -> None:
        """`named` has the name and zone for some IP addresses."""
        self._address, self._named = replace(address, db=0), dict(named)
        self._seeds = [Remote(seed, self._address) for seed in address.seeds]

    async def survey(self) -> Survey:
        known = [member for member in await self._members() if "handshake" not in member.flags]
        servers = await for_each(self.look_at, known)
        for server in servers:
            if server.label:
                self._named.setdefault(server.remote.endpoint.host, server.label[:2])
        zones: dict[str, str] = {}
        for server in servers:
            server.host, zone = self.name_of(server)
            if "noaddr" not in server.member.flags:
                zones[server.host] = zones.get(server.host) or zone
        self._seeds = [server.remote for server in servers if server.up and server.member.slots][:8] or self._seeds
        return Survey(servers, dict(sorted(zones.items())))

    def name_of(self, server: Seen) -> tuple[str, str]:
        address = server.remote.endpoint.host
        name, zone = self._named.get(address) or (server.label[:2] if server.label else (address, ""))
        return name, zone or server.info.get("availability_zone", "")

    def remote(self, endpoint: Endpoint, hostname: str = "") -> Remote:
        return Remote(endpoint, self._address, hostname)

    async def look_at(self, member: Member) -> Seen:
        server = Seen(member, self.remote(member.endpoint, member.hostname))
        if "noaddr" not in member.flags:
            with contextlib.suppress(Unavailable):
                found = await self.ask(server.remote)
                return found if found.id == member.id else server
        return server

    async def ask(self, remote: Remote) -> Seen:
        async with remote.connected() as connection:
            info = await connection.info()
            if info.get("cluster_enabled") != "1":
                raise Invalid(f"Valkey at {remote} is not in cluster mode")
            try:
                view = members.parse_all(await connection.call("CLUSTER", "NODES"))
            except Refused as refusal:
                raise (Denied if "NOPERM" in str(refusal) else Unavailable)(str(refusal)) from None
            itself = next(member for member in view if "myself" in member.flags)
            if not itself.endpoint.host:
                itself = replace(itself, endpoint=Endpoint(remote.endpoint.host, itself.endpoint.port))
            known = {member.id: member for member in view} | {itself.id: itself}
            server = Seen(itself, remote, "", info, await label.read(connection), known)
            with contextlib.suppress(Refused):  # only Valkey 9 has it
                jobs = await connection.call("CLUSTER", "GETSLOTMIGRATIONS")
                server.migrating = any(job[b"state"] not in _ENDED for job in jobs)
            return server

    async def _members(self) -> list[Member]:
        """A seed may be a host's spare, or may have just joined, so the one that knows the most is believed."""
        answers = await asyncio.gather(*map(self.ask, self._seeds), return_exceptions=True)
        if not (views := [list(answer.view.values()) for answer in answers if isinstance(answer, Seen)]):
            raise next(answer for answer in answers if isinstance(answer, BaseException))
        most = max(views, key=len)
        if not any(member.slots for member in most):
            raise Invalid(f"Valkey at {self._address} is not part of a cluster that has slots: name another server")
        return most


async def for_each(work: Callable[[T], Awaitable[R]], items: Iterable[T]) -> list[R]:
    room = asyncio.Semaphore(AT_ONCE)

    async def one(item: T) -> R:
        async with room:
            return await work(item)

    results = await asyncio.gather(*map(one, items), return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results  # type: ignore[return-value]
