"""The whole fabric at a glance, in a size that does not grow with its receivers: for the dashboard, and for metrics."""

import asyncio
import heapq
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, TypeVar

from msgspec import Struct

from seawall.engine.contract import ShardInfo
from seawall.events import Alert, ReceiverInfo, Traffic
from seawall.node.subscription import Subscription, kind_of
from seawall.wire.names import readable

if TYPE_CHECKING:
    from seawall.node.node import Node

K = TypeVar("K")

HISTORY_SECONDS = 300
LISTED, CHANGES, FEEDS = 50, 12, 8
REUSED_FOR = 0.5


class Counts(Struct):
    """One node's, since it started."""

    requests: int
    sent: int
    conflated: int
    lost: int
    cut_offs: int
    refused: dict[str, int]
    datagrams: dict[str, int]
    request_times: list[int]
    delays: list[int]


class Gauges(Struct):
    """One node's, now."""

    node: str
    address: str
    worker: int
    receivers: dict[str, int]
    """By state."""
    connections: dict[str, int]
    feed_memory: int
    overloaded: bool
    lag_seconds: float
    worst_receiver_lag: float
    counts: Counts


class Point(Struct):
    """One second. Times are 99th percentiles, in seconds, good to a factor of two."""

    time: int
    requests: float
    sent: float
    conflated: float
    lost: float
    refused: float
    request_time: float | None
    delay: float | None


class FeedInfo(Struct, frozen=True):
    kind: str
    name: str
    receivers: int


class _Part(Struct):
    gauges: Gauges
    history: list[Point]
    troubled: list[ReceiverInfo]
    changes: list[Alert]
    feeds: list[FeedInfo]


class Status(Struct):
    time: float
    engine: dict[str, int | str]
    nodes: list[Gauges]
    receivers: dict[str, int]
    troubled: list[ReceiverInfo]
    changes: list[Alert]
    feeds: list[FeedInfo]
    refused: dict[str, int]
    history: list[Point]
    traffic: Traffic
    shards: Sequence[ShardInfo]


class Overview:
    def __init__(self, node: "Node") -> None:
        self.connections: Callable[[], dict[str, int]] = dict
        self.worker = 0
        self._node = node
        self._troubled: dict[Subscription, None] = {}
        self._changes: deque[Alert] = deque(maxlen=CHANGES)
        self._history: deque[Point] = deque(maxlen=HISTORY_SECONDS)
        self._last = time.time(), self._counts()
        self._status: asyncio.Task[Status] | None = None
        self._status_at = 0.0
        node.alerts.listeners.append(self._alerted)
        node.peers.handle("overview", None, lambda sender, body: self._here())
        node.peers.handle("gauges", None, lambda sender, body: self._gauges())

    def state_changed(self, receiver: Subscription) -> None:
        if receiver.state in ("slow", "paused"):
            self._troubled[receiver] = None
        else:
            self._troubled.pop(receiver, None)

    def tick(self) -> None:
        now, (then, before) = time.time(), self._last
        if int(now) != int(then) and not 0 <= now - then < 0.5:
            self._last = now, (after := self._counts())
            seconds = max(now - then, 0.5)
            rates = [(getattr(after, name) - getattr(before, name)) / seconds for name in Point.__struct_fields__[1:5]]
            refused = (sum(after.refused.values()) - sum(before.refused.values())) / seconds
            times = _p99(before.request_times, after.request_times), _p99(before.delays, after.delays)
            requests, sent, conflated, lost, refused = (round(rate, 1) for rate in (*rates, refused))
            self._history.append(Point(int(now), requests, sent, conflated, lost, refused, *times))

    async def status(self) -> Status:
        """However many ask, it is worked out about once a second."""
        if not self._status or (self._status.done() and time.monotonic() - self._status_at > REUSED_FOR):
            self._status, self._status_at = asyncio.create_task(self._gather()), time.monotonic()
        return await asyncio.shield(self._status)

    async def workers(self) -> list[Gauges]:
        """Of the nodes that share this one's ports."""
        peers, me = self._node.peers, self._node.engine.node
        same = [node for node in peers.live() if node != me and peers.known[node].address == peers.address]
        answers = await asyncio.gather(*(peers.ask(node, "gauges", None, Gauges) for node in same))
        return list({each.worker: each for each in (*filter(None, answers), self._gauges())}.values())

    async def _gather(self) -> Status:
        node = self._node
        others, traffic = await asyncio.gather(node.peers.ask_others("overview", None, _Part), node.traffic.report())
        parts: list[_Part] = [self._here(), *others]
        feeds = _summed({(f.kind, f.name): f.receivers for f in part.feeds} for part in parts)
        return Status(
            time=time.time(),
            engine=node.engine.describe(),
            nodes=sorted((part.gauges for part in parts), key=lambda each: (each.address, each.worker)),
            receivers=_summed(part.gauges.receivers for part in parts),
            troubled=heapq.nlargest(LISTED, (each for part in parts for each in part.troubled), _trouble),
            changes=heapq.nlargest(CHANGES, (each for part in parts for each in part.changes), lambda each: each.time),
            feeds=[FeedInfo(*feed, count) for feed, count in Counter(feeds).most_common(FEEDS)],
            refused=_summed(part.gauges.counts.refused for part in parts),
            history=_merged([part.history for part in parts]),
            traffic=traffic,
            shards=node.engine.shards(),
        )

    def _here(self) -> _Part:
        node, now = self._node, self._node.engine.now()
        worst = heapq.nlargest(LISTED, self._troubled, lambda each: (each.state == "slow", each.lag_events))
        busiest = heapq.nlargest(FEEDS, node.following.feeds.items(), lambda each: len(each[1].receivers))
        return _Part(
            self._gauges(),
            list(self._history),
            [each.info(node.engine.node, now) for each in node.laggards.slow.values()]
            + [each.info(node.engine.node, now) for each in worst],
            list(self._changes),
            [
                FeedInfo(kind_of(log), readable(log[1][:256]), _listed(feed.receivers))
                for log, feed in busiest
                if feed.receivers
            ],
        )

    def _gauges(self) -> Gauges:
        node, now = self._node, self._node.engine.now()
        states = {"slow": 0, "paused": 0} | Counter(each.state for each in self._troubled)
        return Gauges(
            node=node.engine.node,
            address=node.peers.address,
            worker=self.worker,
            receivers={"live": len(node.subscriptions) - len(self._troubled), **states},
            connections=self.connections(),
            feed_memory=node.hub.budget.used,
            overloaded=node.strain.overloaded,
            lag_seconds=round(node.peers.standing.lag, 3),
            worst_receiver_lag=max((each.lag_seconds(now) for each in self._troubled), default=0.0),
            counts=self._counts(),
        )

    def _counts(self) -> Counts:
        node, totals = self._node, self._node.hub.totals
        return Counts(
            node.heat.requests.ever,
            totals.sent,
            totals.conflated,
            totals.lost,
            node.alerts.cut_offs,
            {str(cause): count for cause, count in node.meter.refused.items()},
            dict(node.meter.datagrams),
            list(node.meter.times),
            list(totals.delays),
        )

    def _alerted(self, alerts: list[Alert]) -> None:
        """Those who simply came and went would crowd out the rest."""
        self._changes += (
            a for a in alerts if a.receiver.reason.startswith("cut off") or "slow" in (a.previous, a.receiver.state)
        )


def upper_bound(bucket: int) -> float:
    """In seconds."""
    return (1 << bucket) / 1e6


def _p99(before: list[int], after: list[int]) -> float | None:
    reached = list(accumulate(new - old for old, new in zip(before, after, strict=True)))
    return next((upper_bound(at) for at, count in enumerate(reached) if count and count >= 0.99 * reached[-1]), None)


def _listed(receivers: Iterable[object]) -> int:
    return sum(isinstance(each, Subscription) for each in receivers)


def _trouble(receiver: ReceiverInfo) -> tuple[bool, bool, int]:
    return receiver.kind in ("node", "replica"), receiver.state == "slow", receiver.lag_events


def _summed(parts: Iterable[dict[K, int]]) -> dict[K, int]:
    totals: dict[K, int] = {}
    for part in parts:
        for name, count in part.items():
            totals[name] = totals.get(name, 0) + count
    return totals


def _merged(histories: Sequence[list[Point]]) -> list[Point]:
    """The newest second is left out unless every node has it."""
    newest, points = min((each[-1].time for each in histories if each), default=0), dict[int, list[Point]]()
    for point in (point for history in histories for point in history if point.time <= newest):
        points.setdefault(point.time, []).append(point)
    return [_together(same) for _, same in sorted(points.items())[-HISTORY_SECONDS:]]


def _together(same: list[Point]) -> Point:
    return Point(
        time=same[0].time,
        requests=sum(point.requests for point in same),
        sent=sum(point.sent for point in same),
        conflated=sum(point.conflated for point in same),
        lost=sum(point.lost for point in same),
        refused=sum(point.refused for point in same),
        request_time=max((point.request_time for point in same if point.request_time), default=None),
        delay=max((point.delay for point in same if point.delay), default=None),
    )
