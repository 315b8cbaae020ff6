"""Whether a cluster is ready for use, and waiting until it is."""

from collections.abc import Awaitable, Callable, Sequence

from seawall.base.polling import Poll
from seawall.cluster.inspect.members import View
from seawall.cluster.remote import TIMEOUT_S, Remote
from seawall.cluster.supervise.server import Server
from seawall.engine.valkey.net.info import Info
from seawall.errors import Unavailable

_ASK_EVERY_S = 0.05

Check = Callable[[Sequence[Remote]], Awaitable[str | None]]
"""Returns what is wrong with the servers, or `None` if nothing is."""


async def wait_for(check: Check, servers: Sequence[Remote], timeout_s: float = TIMEOUT_S) -> None:
    """Repeats `check` until it finds nothing wrong.

    Raises `Unavailable` as soon as a server's process ends, or with the last complaint when time is up.
    """
    poll = Poll(_ASK_EVERY_S, timeout_s)
    while True:
        for server in servers:
            if isinstance(server, Server) and not server.running:
                raise Unavailable(server.why_ended())
        try:
            complaint = await check(servers)
        except Unavailable as error:
            complaint = str(error)
        if complaint is None:
            return
        if not await poll.again():
            raise Unavailable(f"the cluster is not ready after {timeout_s:g} s: {complaint}; see the servers' logs")


async def silent(servers: Sequence[Remote]) -> None:
    """A check that raises `Unavailable` until every server answers PING."""
    for server in servers:
        await server.call("PING")


async def down(servers: Sequence[Remote]) -> str | None:
    """A check that every server says that the cluster is up."""
    for server in servers:
        if Info(await server.call("CLUSTER", "INFO"), server)["cluster_state"] != "ok":
            return f"{server} says that the cluster is down"
    return None


async def unhealthy(servers: Sequence[Remote]) -> str | None:
    """A check that the servers cover every slot, agree on their roles, and have all their replicas online."""
    endpoints = {server.endpoint for server in servers}
    agreed: View = {}
    for server in servers:
        if complaint := await down([server]):
            return complaint
        view = await server.view()
        for endpoint, member in view.items():
            if member.slots and endpoint not in endpoints:
                return f"{server} says that {endpoint}, which is down, is a primary"
        view = {endpoint: member for endpoint, member in view.items() if endpoint in endpoints and not member.doubted}
        if missing := endpoints - view.keys():
            return f"{server} is not in touch with {min(missing)}"
        if view != (agreed := agreed or view):
            return f"{server} and {servers[0]} disagree on who does what"
        if complaint := await _not_replicating(server, view) or await _unlisted(server, view):
            return complaint
    return None


async def _not_replicating(server: Remote, view: View) -> str | None:
    info, itself = await server.info("replication"), view[server.endpoint]
    if itself.primary and info.get("master_link_status") != "up":
        return f"the replica {server} has not caught up with its primary"
    online = sum("state=online" in value for value in info.values())
    if online < sum(member.primary == itself.id for member in view.values()):
        return f"not all replicas of {server} are online"
    return None


async def _unlisted(server: Remote, view: View) -> str | None:
    """Checks CLUSTER SLOTS, from which clients learn of replicas. It lists them later than CLUSTER NODES does."""
    listed = {copy[2].decode() for span in await server.call("CLUSTER", "SLOTS") for copy in span[2:]}
    empty = {member.id for member in view.values() if not member.slots and not member.primary}
    for member in view.values():
        if member.id not in listed and (member.primary or member.id) not in empty:
            return f"{server} does not list {member.endpoint} as a replica yet"
    return None
