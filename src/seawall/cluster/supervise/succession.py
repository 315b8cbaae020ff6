"""Decides when a server that died may come back, and who replaces it if there can be no election. It does no I/O.

A primary that returns before the failover stays primary, and its replicas copy it, losing whatever its AOF lacks.
"""

from collections.abc import Mapping
from typing import NamedTuple

from seawall.cluster.inspect.members import View
from seawall.engine.valkey.net.address import Endpoint
from seawall.engine.valkey.net.info import number


class Witness(NamedTuple):
    """A running server's view of the cluster, and the replication section of its INFO."""

    view: View
    info: Mapping[str, str]

    @property
    def has_synced(self) -> bool:
        """Whether a replica has reached its primary since it started. If not, it stands in no election."""
        return self.info.get("master_link_down_since_seconds") != "-1"

    @property
    def out_of_touch_s(self) -> int:
        """How long a replica has heard nothing from its primary."""
        return max(number(self.info, "master_link_down_since_seconds"), number(self.info, "master_last_io_seconds_ago"))


Running = Mapping[Endpoint, Witness | None]
"""The other servers that are, or may be, running. One that did not answer maps to `None`."""


def awaits_successor(dead: Endpoint, running: Running) -> bool:
    """Whether the dead server is still a primary, and an election could replace it."""
    witnesses = [witness for witness in running.values() if witness]
    if not witnesses:
        return bool(running)
    return any(dead in view and _can_elect(dead, view, running) for view, _ in witnesses)


def is_still_primary(dead: Endpoint, running: Running) -> bool:
    """Whether any server that answered still lists the dead server as having slots."""
    return any(witness and dead in witness.view and witness.view[dead].slots for witness in running.values())


def choose_heir(dead: Endpoint, running: Running, max_absence_s: float) -> Endpoint | None:
    """The replica to promote without an election, if one is sure to have every write that any replica has.

    Every replica that may stand must answer, since one that does not could be further on, or be elected elsewhere. One
    that has been out of touch for more than `max_absence_s` may lack more than the primary's AOF does.
    """
    views = [witness.view for witness in running.values() if witness and dead in witness.view]
    if not all(view[dead].slots for view in views):
        return None
    replicas = {
        member.endpoint
        for view in views
        for member in view.values()
        if member.primary == view[dead].id and not member.flags & {"nofailover", "noaddr"}
    }
    answers = {replica: witness for replica in sorted(replicas) if (witness := running.get(replica))}
    fit = {at: each.info for at, each in answers.items() if each.has_synced and each.out_of_touch_s <= max_absence_s}
    # Offsets can be compared only within one stream. A replica that has just left another shard still has that one's.
    if len(answers) < len(replicas) or len({info.get("master_replid") for info in fit.values()}) != 1:
        return None
    return max(fit, key=lambda replica: number(fit[replica], "slave_repl_offset"))


def _can_elect(dead: Endpoint, view: View, running: Running) -> bool:
    voters = [member.endpoint for member in view.values() if member.slots]
    candidates = [
        running[member.endpoint]
        for member in view.values()
        if member.primary == view[dead].id and member.endpoint in running
    ]
    return (
        dead in voters
        and 2 * sum(voter in running for voter in voters) > len(voters)
        and any(candidate is None or candidate.has_synced for candidate in candidates)
    )
