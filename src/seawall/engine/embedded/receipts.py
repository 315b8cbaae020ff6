"""The results of writes that a client may still send again, so that each is applied once."""

from typing import Any

from seawall.base.limits import MAX_TIMEOUT_S
from seawall.engine.contract import Op
from seawall.engine.ordering import UNORDERED, order_key
from seawall.errors import Invalid, Overloaded

MAX_CLIENTS = 200_000
MAX_PER_CLIENT = 100_000
MAX_RESULTS = 2_000_000
KEPT_FOR_US = int(2 * MAX_TIMEOUT_S * 1e6)

Receipt = tuple[bytes, int, int, Any]
"""Client, request, the client's lowest open request, and result."""

Latest = dict[tuple[bytes, int], int]
"""By client and order key, the latest request applied. `engine.ordering` says why it is kept."""

NOT_APPLIED = object()


class _Client:
    """One client's receipts. `seen` is the stamp of its last write."""

    __slots__ = ("highest", "latest", "lowest_open", "prune_at", "results", "seen", "unbroken")

    def __init__(self) -> None:
        self.results: dict[int, Any] = {}
        self.latest: dict[int, int] = {}  # the latest request committed, by order key
        self.highest = 0  # no request in `latest` is above this
        self.unbroken = 0  # every request from the lowest open request up to this one was applied
        self.lowest_open = 0
        self.seen = 0
        self.prune_at = 4


class Receipts:
    """Deduplicates clients' writes. A receipt is the stored result of one request."""

    def __init__(self) -> None:
        self.new: list[Receipt] = []
        """The receipts of this transaction. Request 0 says that the client has retired."""
        self.new_latest: Latest = {}
        """What this transaction adds to the clients' `latest` if it commits."""
        self._clients: dict[bytes, _Client] = {}
        self._count = self._expired = 0

    def look_up(self, name: bytes, request: int, lowest_open: int, op: Op, now: int) -> Any:
        """The request's first result, or `NOT_APPLIED` if it may be applied now."""
        client = self._clients.get(name)
        if client is None:
            if len(self._clients) >= MAX_CLIENTS:
                raise Overloaded(f"{MAX_CLIENTS:,} clients have written lately without closing", retry_after=5)
            client = self._clients[name] = _Client()
        client.seen = now
        if request in client.results:
            return client.results[request]
        if lowest_open > client.lowest_open:
            self._raise_lowest_open(client, lowest_open)
        if request < client.lowest_open:
            raise Invalid(f"request {request} is below the floor that its client gave in SW.DONE")
        if request < client.highest and request < self._latest(name, order_key(op)):
            raise Overloaded("this client's later write to the same map or topic was applied first: nothing was done")
        if len(client.results) >= MAX_PER_CLIENT or self._count >= MAX_RESULTS:
            raise Overloaded("too many writes are waiting to be confirmed by their clients")
        return NOT_APPLIED

    def _latest(self, name: bytes, order: int) -> int:
        return self.new_latest.get((name, order), self._clients[name].latest.get(order, 0))

    def result(self, name: bytes, request: int) -> Any:
        return self._clients[name].results.get(request, NOT_APPLIED) if name in self._clients else NOT_APPLIED

    def _raise_lowest_open(self, client: _Client, lowest_open: int) -> None:
        client.lowest_open = lowest_open
        if len(client.results) >= client.prune_at:
            self._prune(client)

    def _prune(self, client: _Client) -> None:
        results = client.results
        client.results = {request: result for request, result in results.items() if request >= client.lowest_open}
        client.latest = {order: request for order, request in client.latest.items() if request >= client.lowest_open}
        client.prune_at = min(MAX_PER_CLIENT, 4 + 2 * len(client.results))
        self._count -= len(results) - len(client.results)

    def add(self, name: bytes, request: int, op: Op, result: Any) -> None:
        client = self._clients[name]
        client.results[request] = result
        self._count += 1
        self.new.append((name, request, client.lowest_open, result))
        if request == client.unbroken + 1 or request == client.lowest_open:
            client.unbroken = request  # it overtook no earlier request, so `latest` need not record it
        elif (order := order_key(op)) != UNORDERED:
            self.new_latest[name, order] = request
            if request > client.highest:
                client.highest = request

    def retire(self, name: bytes, lowest_open: int | None = None) -> None:
        """Drops a client's receipts below `lowest_open`, or for `None` all of them.

        A new `lowest_open` is not stored, because the client gives it again after a restart.
        """
        client = self._clients.get(name)
        if client and lowest_open is not None:
            client.lowest_open = max(client.lowest_open, lowest_open)
            self._prune(client)
        elif client:
            self._count -= len(self._clients.pop(name).results)
            self.new.append((name, 0, 0, None))

    def expire(self, now: int) -> None:
        """Forgets the clients that have not written lately. Most calls return at once."""
        if now - self._expired < KEPT_FOR_US // 60:
            return
        self._expired = now
        for name in [name for name, client in self._clients.items() if now - client.seen > KEPT_FOR_US]:
            self._count -= len(self._clients.pop(name).results)

    def all(self) -> list[Receipt]:
        return [
            (name, request, client.lowest_open, result)
            for name, client in self._clients.items()
            for request, result in client.results.items()
            if request >= client.lowest_open
        ]

    def all_latest(self) -> Latest:
        return {
            (name, order): request
            for name, client in self._clients.items()
            for order, request in client.latest.items()
            if request >= client.lowest_open
        }

    def restore(self, receipts: list[Receipt], latest: Latest, now: int) -> None:
        for name, request, lowest_open, result in receipts:
            if not request:
                self.retire(name)
                continue
            client = self._clients.get(name) or self._clients.setdefault(name, _Client())
            client.seen = now
            self._count += request not in client.results
            client.results[request] = result
            if lowest_open > client.lowest_open:
                self._raise_lowest_open(client, lowest_open)
        self.new_latest.update(latest)
        self.settle()

    def settle(self) -> None:
        """Makes the transaction's receipts final, once it is committed."""
        for (name, order), request in self.new_latest.items():
            if client := self._clients.get(name):
                client.latest[order] = request
                client.highest = max(client.highest, request)
        self.new.clear()
        self.new_latest.clear()

    def undo(self) -> None:
        for name, request, _, _ in self.new:
            client = self._clients.get(name)
            if client and client.results.pop(request, NOT_APPLIED) is not NOT_APPLIED:
                client.unbroken = 0
                self._count -= 1
        self.new.clear()
        self.new_latest.clear()
