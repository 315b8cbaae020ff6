"""Decides when a server that died may come back. It does no I/O.

A primary that returns before the failover stays primary, and its replicas copy it, losing whatever its AOF lacks.
"""

from collections.abc import Mapping
from typing import NamedTuple

from seawall.cluster.members import View
from seawall.engine.valkey.address import Endpoint


class Witness(NamedTuple):
    view: View
    has_synced: bool
    """A replica that has not reached its primary since it started stands in no election."""


def awaits_successor(dead: Endpoint, running: Mapping[Endpoint, Witness | None]) -> bool:
    """Whether it is still a primary, and an election can replace it. A server that gave no answer has `None`."""
    witnesses = [witness for witness in running.values() if witness]
    if not witnesses:
        return bool(running)
    return any(dead in view and _can_elect(dead, view, running) for view, _ in witnesses)


def _can_elect(dead: Endpoint, view: View, running: Mapping[Endpoint, Witness | None]) -> bool:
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
