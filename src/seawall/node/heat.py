"""Counts a node's requests and their bytes by key, topic and limiter, cheaply enough to be always on.

Requests are sampled, ever more thinly as they come faster. Large values are rare and weigh much, so all are counted.
"""

import heapq
from collections.abc import Sequence
from operator import itemgetter
from random import random
from typing import Any

from seawall.admission.hot import Hot
from seawall.engine import contract as ops

NAME_BYTES = 256
LARGE = 4096
SAMPLES = 8192
"""After so many in one second, the stride doubles."""
BIGGEST = 32

Name = tuple[str, int, bytes]
"""The kind, the database, and the start of the name."""

_ON_ONE_KEY = frozenset([ops.Increment, ops.Expire, ops.Acquire, ops.Revoke])
_NO_VALUE = (None,)


class Heat:
    def __init__(self, now: float) -> None:
        self.requests: Hot[Name] = Hot(now)
        self.bytes: Hot[Name] = Hot(now)
        self.biggest: dict[tuple[int, bytes], int] = {}
        """The sizes that some keys had when last seen."""
        self._least = 0  # that a value must pass to be among them
        self._stride = self._gap = 1
        self._skip = self._samples = 0
        self._second_began = now

    def count(self, batch: Sequence[Any], done: ops.Done, results: list[Any]) -> None:
        """Takes the place of `done`, and calls it first."""
        done(results)
        for op, result in zip(batch, results):  # noqa: B905  (a keyword makes zip several times slower)
            if (kind := type(op)) is ops.Once:
                kind = type(op := op.op)
            if kind is ops.Get and type(result) is list:
                names, values = op.keys, result
            elif kind is ops.Set:
                names, values = op.keys, op.values
            else:
                self._count_other(op, result)
                continue
            self._skip -= len(names)
            if self._skip < 0 or len(names) > 1 or len(values[0] or b"") >= LARGE:
                self._count_keys(op.db, names, values)

    def tick(self, now: float) -> None:
        self.requests.tick(now)
        self.bytes.tick(now)
        if now - self._second_began >= 1:
            self._stride, self._samples, self._second_began = max(1, self._stride // 2), 0, now
            self._skip = min(self._skip, self._stride - 1)
            self._gap = min(self._gap, self._stride)

    def measured(self, sizes: dict[tuple[int, bytes], int | None]) -> None:
        """Takes the sizes that some of the biggest have now."""
        known = self.biggest | sizes
        self.biggest, self._least = {key: size for key, size in known.items() if size}, 0

    def _count_other(self, op: Any, result: Any) -> None:
        kind = type(op)
        if kind is ops.Append:
            name = "topic", 0, op.topic[:NAME_BYTES]
            self.requests.add(name, len(op.values))
            self.bytes.add(name, sum(map(len, op.values)))
        elif kind is ops.Take:
            self.requests.add(("limiter", 0, op.limiter), 1)
        elif found := _keys_and_values(op, result):
            self._skip -= len(found[0])
            self._count_keys(op.db, *found)

    def _count_keys(self, db: int, keys: Sequence[bytes], values: Sequence[bytes | None]) -> None:
        """`_skip` is already less by their number."""
        if max(map(len, filter(None, values)), default=0) >= LARGE:
            for key, value in zip(keys, values, strict=True):
                if value and len(value) >= LARGE:
                    self._weigh(db, key, len(value), 1)
        while self._skip < 0:
            key, size = keys[self._skip], len(values[self._skip] or b"")
            self.requests.add(("key", db, key[:NAME_BYTES]), self._gap)
            if 0 < size < LARGE:
                self._weigh(db, key, size, self._gap)
            self._samples += 1
            if self._samples == SAMPLES:
                self._stride, self._samples = 2 * self._stride, 0
            self._gap = 1 + int(random() * (2 * self._stride - 1))  # a fixed one would fall in step with a pattern
            self._skip += self._gap

    def _weigh(self, db: int, key: bytes, size: int, times: int) -> None:
        self.bytes.add(("key", db, key[:NAME_BYTES]), size * times)
        if size > self._least:
            self.biggest[db, key] = size
            if len(self.biggest) > 2 * BIGGEST:
                self.biggest = dict(heapq.nlargest(BIGGEST, self.biggest.items(), key=itemgetter(1)))
                self._least = min(self.biggest.values())


def _keys_and_values(op: Any, result: Any) -> tuple[Sequence[bytes], Sequence[bytes | None]] | None:
    kind = type(op)
    if kind is ops.Fetch and type(result) is list:
        return op.keys, [entry and entry.value for entry in result]
    if kind in (ops.Get, ops.Fetch, ops.Delete):
        return op.keys, _NO_VALUE * len(op.keys)
    if kind is ops.Inspect:
        return (op.key,), (result.value if type(result) is ops.Entry else None,)
    if kind in (ops.Swap, ops.Renew):
        return (op.key,), (op.value,)
    return ((op.key,), _NO_VALUE) if kind in _ON_ONE_KEY else None
