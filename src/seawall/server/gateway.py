"""The one way by which the reads and writes of the Redis, native and HTTP protocols enter the node.

| Step | Where | What it does |
|---|---|---|
| Rates | `Gateway.charge` or `Gateway.pace` | Counts the request against its address and its token |
| Rights | `Batch.add` | Checks each operation of a `Plan` against the caller's rights |
| Statistics, backpressure | `Batch.submit` | Calls `Node.read` or `Node.write`, which do both |

Rates are a step of their own because they come before parsing, and also cover requests that have no operations. A
protocol that skips that step fails in `Batch.add`.
"""

from collections.abc import Sequence
from typing import Any, Protocol, TypeVar, final

from seawall.engine.contract import Done, Early, Op
from seawall.node.backpressure.wait_queues import Waiter
from seawall.node.calls import call
from seawall.node.node import Node
from seawall.node.subscriptions.subscription import Caller, Subscription
from seawall.server.access import Rights
from seawall.server.plan import Plan
from seawall.server.rate_limits import RateLimits

R = TypeVar("R")


class Peer(Protocol):
    """A connection or an HTTP request."""

    address: str


@final
class Gateway:
    """One caller's way into the node. A RESP connection has one for its lifetime, and an HTTP request has its own."""

    __slots__ = ("_peer", "node", "rate_limits", "rights", "uncounted")

    def __init__(self, node: Node, rate_limits: RateLimits | None, peer: Peer, rights: Rights) -> None:
        self.node, self.rate_limits, self._peer, self.rights = node, rate_limits, peer, rights
        self.uncounted = rate_limits is not None
        """True if the node has rate limits and neither `charge` nor `pace` has yet been called."""

    def charge(self, exempt: bool = False) -> None:
        """Counts one request against the rate limits, unless it is exempt. Raises `RateLimited` if it is over one."""
        self.uncounted = False
        if self.rate_limits is not None and not exempt:
            self.rate_limits.take(self._peer.address, self.rights.token)

    def pace(self, requests: int, authenticated: bool) -> tuple[int, float]:
        """Like `charge`, but delays requests instead of refusing them.

        Returns how many of them were counted, and the seconds that those must wait before they run.
        """
        self.uncounted = False
        if self.rate_limits is None:
            return requests, 0.0
        return self.rate_limits.reserve(self._peer.address, requests, self.rights.token if authenticated else None)

    def shortcut(self) -> Node | None:
        """The node itself, if the caller has every right, so that a single hot operation can do without a `Batch`."""
        return self.node if self.rights.unlimited else None

    async def run(self, plan: Plan[R]) -> R:
        """Runs one plan and returns its reply. Raises the first error among its results."""
        batch = Batch(self)
        batch.add(plan)
        return plan.encode(*await call(self.node.write if batch.writes else self.node.read, *batch.ops))


class Batch:
    """Operations that the caller is allowed, gathered to go to the node in one call. It is reused after `submit`."""

    __slots__ = ("gateway", "ops", "writes")

    def __init__(self, gateway: Gateway) -> None:
        self.gateway = gateway
        self.ops: list[Op] = []
        self.writes = False
        """Whether the batch goes as a write. Any reads in it then see the writes before them."""

    def add(self, plan: Plan[Any]) -> None:
        """Raises `Denied`, and adds nothing, if the caller lacks the right to any of the plan's operations."""
        assert not self.gateway.uncounted, "a protocol must call Gateway.charge or Gateway.pace first"
        rights = self.gateway.rights
        for op in plan.ops:
            if not rights.unlimited:
                rights.check(op)
            if op.traits.writes:
                self.writes = True
        self.ops += plan.ops

    def submit(
        self,
        done: Done,
        timeout_s: float,
        early: Early | None = None,
        caller: Caller | None = None,
        handlers: Sequence[Subscription] = (),
    ) -> Waiter | None:
        """Hands the operations to the node, and empties the batch. See `Node.write` for the arguments and result."""
        ops, self.ops = self.ops, []
        if not self.writes:
            self.gateway.node.read(ops, done, timeout_s, early)
            return None
        self.writes = False
        return self.gateway.node.write(ops, done, timeout_s, caller, handlers, early)
