"""The results of writes that a client may still send again, so that each is applied once."""

# mypyc: compile

from typing import Any, Final, final

import msgspec
from mypy_extensions import mypyc_attr

from seawall.base.limits import MAX_TIMEOUT_S
from seawall.engine.contract import Op
from seawall.engine.ordering import UNORDERED, order_key
from seawall.errors import Invalid, Overloaded

MAX_CLIENTS: Final = 200_000
MAX_PER_CLIENT: Final = 100_000
MAX_RESULTS: Final = 2_000_000
KEPT_FOR_US: Final = int(2 * MAX_TIMEOUT_S * 1e6)

Receipt = tuple[bytes, int, int, Any]
"""Client, request, the client's lowest open request, and result. Request 0 says that the client has retired."""

Latest = dict[tuple[bytes, int], int]
"""By client and order key, the latest request applied. `engine.ordering` says why it is kept."""

NOT_APPLIED: Final = object()

_encode: Final = msgspec.msgpack.Encoder().encode
_decode: Final = msgspec.msgpack.Decoder(tuple[list[bytes], list[int], list[int], list[Any], Latest]).decode


@final
@mypyc_attr(acyclic=True)
class _Client:
    """One client's receipts. `seen` is the stamp of its last write."""

    __slots__ = ("highest", "latest", "lowest_open", "prune_at", "results", "seen", "unbroken")

    def __init__(self) -> None:
        self.results: dict[int, Any] = {}
        self.latest: dict[int, int] = {}  # the latest request committed, by order key
        self.highest = 0  # no request in `results` or `latest` is above this
        self.unbroken = 0  # every request from the lowest open request up to this one was applied
        self.lowest_open = 0
        self.seen = 0
        self.prune_at = 4


@final
class _Columns:
    """Receipts as they are stored: a list for each part of a `Receipt`, and what they add to the clients' `latest`."""

    __slots__ = ("latest", "lowest_open", "names", "requests", "results")

    def __init__(self) -> None:
        self.names: list[bytes] = []
        self.requests: list[int] = []
        self.lowest_open: list[int] = []
        self.results: list[Any] = []
        self.latest: Latest = {}

    def add(self, name: bytes, request: int, lowest_open: int, result: Any) -> None:
        self.names.append(name)
        self.requests.append(request)
        self.lowest_open.append(lowest_open)
        self.results.append(result)

    def encode(self) -> bytes:
        return _encode((self.names, self.requests, self.lowest_open, self.results, self.latest)) if self.names else b""


@final
class Receipts:
    """Deduplicates clients' writes. A receipt is the stored result of one request."""

    def __init__(self) -> None:
        self.max_per_client, self.max_results, self.kept_for_us = MAX_PER_CLIENT, MAX_RESULTS, KEPT_FOR_US
        self._new = _Columns()  # those of the open transaction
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
        if request <= client.highest and request in client.results:
            return client.results[request]
        if lowest_open > client.lowest_open:
            self._raise_lowest_open(client, lowest_open)
        if request < client.lowest_open:
            raise Invalid(f"request {request} is below the floor that its client gave in SW.DONE")
        if request < client.highest and request < self._latest(name, order_key(op)):
            raise Overloaded("this client's later write to the same map or topic was applied first: nothing was done")
        if len(client.results) >= self.max_per_client or self._count >= self.max_results:
            raise Overloaded("too many writes are waiting to be confirmed by their clients")
        return NOT_APPLIED

    def _latest(self, name: bytes, order: int) -> int:
        return self._new.latest.get((name, order), self._clients[name].latest.get(order, 0))

    def result(self, name: bytes, request: int) -> Any:
        return self._clients[name].results.get(request, NOT_APPLIED) if name in self._clients else NOT_APPLIED

    def _raise_lowest_open(self, client: _Client, lowest_open: int) -> None:
        client.lowest_open = lowest_open
        if lowest_open > client.highest or len(client.results) >= client.prune_at:
            self._prune(client)

    def _prune(self, client: _Client) -> None:
        lowest_open = client.lowest_open
        self._count -= len(client.results)
        if lowest_open > client.highest:
            client.results.clear()
        else:
            client.results = {request: result for request, result in client.results.items() if request >= lowest_open}
        if client.latest:
            client.latest = {order: request for order, request in client.latest.items() if request >= lowest_open}
        client.prune_at = min(self.max_per_client, 4 + 2 * len(client.results))
        self._count += len(client.results)

    def add(self, name: bytes, request: int, op: Op, result: Any) -> None:
        client = self._clients[name]
        client.results[request] = result
        client.highest = max(client.highest, request)
        self._count += 1
        self._new.add(name, request, client.lowest_open, result)
        if request == client.unbroken + 1 or request == client.lowest_open:
            client.unbroken = request  # it overtook no earlier request, so `latest` need not record it
        elif (order := order_key(op)) != UNORDERED:
            self._new.latest[name, order] = request

    def retire(self, name: bytes, lowest_open: int | None = None) -> None:
        """Drops a client's receipts below `lowest_open`, or for `None` all of them.

        A new `lowest_open` is not stored, because the client gives it again after a restart.
        """
        client = self._clients.get(name)
        if client is None:
            return
        if lowest_open is not None:
            client.lowest_open = max(client.lowest_open, lowest_open)
            self._prune(client)
        else:
            self._count -= len(self._clients.pop(name).results)
            self._new.add(name, 0, 0, None)

    def expire(self, now: int) -> None:
        """Forgets the clients that have not written lately. Most calls return at once."""
        if now - self._expired < self.kept_for_us // 60:
            return
        self._expired = now
        for name in [name for name, client in self._clients.items() if now - client.seen > self.kept_for_us]:
            self._count -= len(self._clients.pop(name).results)

    def encode_new(self) -> bytes:
        """The open transaction's receipts, for `replay`. It is empty if there are none."""
        return self._new.encode()

    def encode_all(self) -> bytes:
        """As `encode_new`, for all the receipts that may still be needed."""
        columns = _Columns()
        for name, client in self._clients.items():
            for request, result in client.results.items():
                if request >= client.lowest_open:
                    columns.add(name, request, client.lowest_open, result)
            for order, request in client.latest.items():
                if request >= client.lowest_open:
                    columns.latest[name, order] = request
        return columns.encode()

    def replay(self, data: bytes, now: int) -> None:
        """Restores encoded receipts, or raises `ValueError`."""
        try:
            names, requests, lowest_open, results, latest = _decode(data)
        except (msgspec.DecodeError, RecursionError, TypeError) as error:
            raise ValueError(f"receipts are malformed: {error}") from None
        self.restore(list(zip(names, requests, lowest_open, results, strict=True)), latest, now)

    def restore(self, receipts: list[Receipt], latest: Latest, now: int) -> None:
        for name, request, lowest_open, result in receipts:
            if not request:
                self.retire(name)
                continue
            client = self._clients.get(name) or self._clients.setdefault(name, _Client())
            client.seen = now
            self._count += request not in client.results
            client.results[request] = result
            client.highest = max(client.highest, request)
            if lowest_open > client.lowest_open:
                self._raise_lowest_open(client, lowest_open)
        self._new.latest.update(latest)
        self.settle()

    def settle(self) -> None:
        """Makes the transaction's receipts final, once it is committed."""
        if not self._new.names and not self._new.latest:
            return
        for (name, order), request in self._new.latest.items():
            if client := self._clients.get(name):
                client.latest[order] = request
                client.highest = max(client.highest, request)
        self._new = _Columns()

    def undo(self) -> None:
        for name, request in zip(self._new.names, self._new.requests, strict=True):
            client = self._clients.get(name)
            if client and client.results.pop(request, NOT_APPLIED) is not NOT_APPLIED:
                client.unbroken = 0
                self._count -= 1
        self._new = _Columns()
