"""A receiver as its node knows it: who it is, and what it follows."""

from collections.abc import Callable

from msgspec import Struct

from seawall.base.names import readable
from seawall.engine.contract import TOPICS, LogId
from seawall.events import ReceiverInfo
from seawall.feeds.link import Link
from seawall.feeds.receiver import Receiver
from seawall.node.subscriptions.rules import Kind, RequestedOptions

IN_LINE = "it is waiting for its turn to take a snapshot"


class Caller(Struct):
    """The connection that a subscription is for."""

    link: Link
    address: str
    on_gone: Callable[["Subscription"], None] = lambda subscription: None


class Subscription(Receiver):
    """A receiver with what the node needs to list it, resume it and route to it. The node sets these attributes."""

    __slots__ = ("answered", "caller", "claim", "durable", "id", "log", "pattern", "requested")

    caller: Caller
    id: int
    log: LogId
    requested: RequestedOptions
    durable: bytes | None
    claim: int
    """For a durable receiver, the number of its claim on the durable id. A higher claim takes the id over."""
    pattern: bytes | None
    """The pattern, if this receiver serves a pattern subscription on one topic while that topic is busy."""
    answered: int
    """How many of its delivered events have been used up by `answer`."""

    def answer(self, count: int) -> bool:
        """Counts a write of `count` events by this receiver's handler. Returns whether it may skip the wait queue.

        A handler that publishes to its own `block` feed would otherwise wait for itself. Each delivered event earns it
        one event ahead of the queue, and it can save up at most `max_lag` of those.
        """
        delivered = self.delivered
        answered = max(self.answered, delivered - self.options.max_lag)
        self.answered = min(delivered, answered + count)
        return answered < delivered

    def info(self, node: str, now: int) -> ReceiverInfo:
        return ReceiverInfo(
            id=self.id,
            node=node,
            name=readable(self.requested.name),
            role=readable(self.requested.role),
            token=self.requested.token,
            address=self.caller.address,
            transport=self.requested.transport,
            kind=kind_of(self.log),
            feed=readable(self.log[1]),
            durable=None if self.durable is None else readable(self.durable),
            policy=self.options.policy,
            state=self.state,
            reason=self.health.reason or (IN_LINE if self.in_line else ""),
            offered=self.offered,
            delivered=self.delivered,
            conflated=self.conflated,
            lost=self.lost,
            lag_events=self.lag_events,
            lag_bytes=self.lag_bytes,
            lag_seconds=round(self.lag_seconds(now), 3),
            send_seconds=round(self.health.slowness.trend, 3),
        )


def kind_of(log: LogId) -> Kind:
    return "topic" if log[0] == TOPICS else "map"
