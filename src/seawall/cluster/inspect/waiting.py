"""Waits for a cluster to settle, for as long as it makes progress, and tells the user what it is waiting for."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Collection
from time import monotonic

from seawall.cluster.inspect.survey import Group, Survey
from seawall.cluster.inspect.surveyor import Surveyor
from seawall.cluster.timeouts import TIMEOUT_S
from seawall.errors import Unavailable

LOOK_EVERY_S = 0.05
FIRST_SAY_S, SAY_EVERY_S = 2.0, 5.0

_PROGRESS = "master_sync_read_bytes", "loading_loaded_bytes", "current_save_keys_processed"


class Changed(Exception):
    """The cluster no longer matches what the plan assumed, so the run must plan again."""


class Waiting:
    """The waits of one run. `survey` is always the latest that it has taken."""

    def __init__(self, surveyor: Surveyor, first: Survey, leaving: Collection[str], say: Callable[[str], None]) -> None:
        """Replicas on hosts that are `leaving` are not waited for."""
        self.survey = first
        self._surveyor, self._leaving, self._say = surveyor, leaving, say

    async def settled(self, wanted: Callable[[Survey], str | None] = lambda survey: None) -> Survey:
        """Waits until nothing is in progress and `wanted` has no complaint. Returns the survey that showed this."""

        async def complaint() -> str | None:
            self.survey = await self._surveyor.survey()
            cause = wanted(self.survey)
            return self.survey.unsettled(self._leaving) or cause

        await self.until(complaint)
        return self.survey

    async def caught_up(self, group: Group) -> None:
        """Waits until each working replica has every write that the primary has now."""
        offset = int((await group.primary.remote.info("replication"))["master_repl_offset"])

        async def complaint() -> str | None:
            for replica in filter(lambda server: server.works, group.replicas):
                info = await replica.remote.info("replication")
                if info.get("master_link_status") != "up" or int(info["slave_repl_offset"]) < offset:
                    return f"{replica} is behind its primary"
            return None

        await self.until(complaint)

    async def until(self, complaint: Callable[[], Awaitable[str | None]]) -> None:
        """Polls until there is no complaint.

        Raises `Unavailable` after `TIMEOUT_S` in which no sync or move advances.
        """
        began = busy_at = monotonic()
        say_at, furthest = began + FIRST_SAY_S, Counter[tuple[str, str]]()
        while True:
            try:
                if not (cause := await complaint()):
                    return
            except Unavailable as error:
                cause = str(error)
            now, live = monotonic(), self.survey.live
            # Only getting further than ever before is progress, so a sync that keeps restarting times out.
            reached = Counter({(server.id, name): server.number(name) for server in live for name in _PROGRESS})
            if reached - furthest or any(server.migrating for server in live):
                busy_at, furthest = now, furthest | reached
            if now - busy_at > TIMEOUT_S:
                raise Unavailable(f"gave up after {now - began:.0f} s, as {cause}: see that server's log")
            if now >= say_at:
                say_at = now + SAY_EVERY_S
                self._say(f"  waiting, as {cause}")
            await asyncio.sleep(min(max(LOOK_EVERY_S, (now - began) / 10), 1))
