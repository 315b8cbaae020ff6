"""The native requests of an operator: they list receivers and traffic, and remove durable receivers."""

from collections.abc import Callable, Coroutine
from typing import Any

import msgspec

from seawall.base.names import readable
from seawall.server.native.requests import Scope, exactly, number
from seawall.wire import resp


async def _receivers(scope: Scope, arguments: list[bytes]) -> bytes:
    scope.rights.require_all("admin")
    node, after = exactly(2, arguments)
    return msgspec.json.encode(await scope.node.roster.page(readable(node), number(after)))


async def _traffic(scope: Scope, arguments: list[bytes]) -> bytes:
    scope.rights.require_all("admin")
    return msgspec.json.encode(await scope.node.traffic.report())


async def _durables(scope: Scope, arguments: list[bytes]) -> bytes:
    scope.rights.require_all("admin")
    return msgspec.json.encode(await scope.node.durables.all())


async def _forget(scope: Scope, arguments: list[bytes]) -> int:
    topic, name = exactly(2, arguments)
    scope.rights.require("admin", topic)
    return await scope.node.durables.remove(topic, name)


ADMIN: dict[bytes, Callable[[Scope, list[bytes]], Coroutine[Any, Any, resp.Value]]] = {
    b"SW.RECEIVERS": _receivers,
    b"SW.DURABLES": _durables,
    b"SW.TRAFFIC": _traffic,
    b"SW.FORGET": _forget,
}
