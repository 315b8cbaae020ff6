"""Which keys, topics and limiters take most of a node's requests."""

import random
from collections.abc import Sequence
from time import monotonic
from typing import Any

from seawall.admission.hot import Hot
from seawall.engine import contract as ops
from seawall.events import HotSpot
from seawall.node.peers import Peers
from seawall.wire.names import readable

NAME_BYTES = 256

_MANY = frozenset([ops.Get, ops.Set, ops.Delete])
_ONE = frozenset([ops.Inspect, ops.Swap, ops.Increment, ops.Expire])


class Heat:
    def __init__(self, node: str, peers: Peers) -> None:
        self._node, self._peers = node, peers
        self._hot: Hot[tuple[Any, int, bytes]] = Hot(monotonic(), random.Random())
        peers.handle("hot", None, lambda sender, body: self.here())

    def count(self, batch: Sequence[Any]) -> None:
        hot = self._hot
        for op in batch:
            if (kind := type(op)) is ops.Once:
                kind = type(op := op.op)
            hot.countdown -= len(op.keys) if kind in _MANY else len(op.values) if kind is ops.Append else 1
            while hot.countdown <= 0:
                hot.sample(_name(op, hot.countdown - 1), monotonic())

    def here(self) -> list[HotSpot]:
        return [
            HotSpot(kind=kind, name=readable(name), database=db, node=self._node, rate=rate, share=share)
            for (kind, db, name), rate, share in self._hot.report(monotonic())
        ]

    async def everywhere(self) -> list[HotSpot]:
        others = await self._peers.ask_others("hot", None, list[HotSpot])
        return sorted([*self.here(), *(spot for spots in others for spot in spots)], key=lambda spot: -spot.rate)


def _name(op: Any, index: int) -> tuple[str, int, bytes] | None:
    kind = type(op)
    if kind in _MANY or kind in _ONE:
        return "key", op.db, (op.keys[index] if kind in _MANY else op.key)[:NAME_BYTES]
    if kind is ops.Append:
        return "topic", 0, op.topic[:NAME_BYTES]
    return ("limiter", 0, op.limiter) if kind is ops.Take else None
