"""The list of a fabric's receivers. Each node has its own part, and asks the others for theirs."""

from itertools import count, islice
from typing import Protocol

from seawall.engine import contract as ops
from seawall.events import ReceiverInfo
from seawall.node.peers import Peers

PAGE = 1000


class Listed(Protocol):
    id: int

    def info(self, node: str, now: int) -> ReceiverInfo: ...


class Roster:
    def __init__(self, engine: ops.Engine, peers: Peers) -> None:
        self.ids = count(1)
        self._engine, self._peers = engine, peers
        self._listed: dict[int, Listed] = {}  # by id, rising
        peers.handle("receivers", int, lambda sender, after: self._own(after))

    def add(self, receiver: Listed) -> None:
        receiver.id = next(self.ids)
        self._listed[receiver.id] = receiver

    def remove(self, receiver: Listed) -> None:
        del self._listed[receiver.id]

    async def page(self, node: str, after: int) -> list[ReceiverInfo]:
        """Some of those that come after this one, by node and id. A node that is silent is itself listed, as slow."""
        for each in self._peers.live():
            if each >= node and (page := await self._page_of(each, after if each == node else 0)):
                return page
        return []

    async def _page_of(self, node: str, after: int) -> list[ReceiverInfo]:
        if node == self._engine.node:
            return self._own(after)
        return await self._peers.ask(node, "receivers", after, list[ReceiverInfo]) or []

    def _own(self, after: int) -> list[ReceiverInfo]:
        node, now = self._engine.node, self._engine.now()
        return [self._listed[id].info(node, now) for id in islice(filter(after.__lt__, self._listed), PAGE)]
