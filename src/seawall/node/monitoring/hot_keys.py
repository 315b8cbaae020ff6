"""Counts a node's requests and their bytes by key, topic and limiter, cheaply enough to be always on.

One key in `stride` is sampled, and the stride grows with the rate of requests. A sample is only appended to a list,
which is counted in bulk later. Large values are rare but weigh much, so every one is counted once its key has been
written or sampled on this node.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial
from operator import itemgetter
from random import random
from typing import Any

from seawall.admission.top_k import Hot
from seawall.engine import contract as ops
from seawall.errors import Error
from seawall.node.monitoring.bookkeeping import log_fault

NAME_BYTES = 256
LARGE_BYTES = 16 * 1024
LARGE_KEYS = 1024
STEADY_SAMPLES, SAMPLES = 4000, 16_000
"""The samples a second that the stride aims for, and the number within a second at which the stride is doubled."""
WHOLE = 32
"""An operation or batch with up to this many keys is sampled whole or not at all. A larger one is sampled in part."""
TOP = 128
"""How many keys of each bulk count are added by name. The rest are added only to the total."""
BIGGEST = 32

Name = tuple[str, int, bytes]
"""The kind, the database, and the start of the name."""

_size = itemgetter(1)


class HotKeys:
    """The top keys, topics and limiters by requests and by bytes, and the largest values seen."""

    def __init__(self, now: float) -> None:
        self.requests: Hot[Name] = Hot(now)
        self.bytes: Hot[Name] = Hot(now)
        self.biggest: dict[tuple[int, bytes], int] = {}
        """The sizes that some keys had when last seen."""
        self._least = 0  # the size in bytes that a value must pass to enter `biggest`
        self._sampled: dict[int, tuple[list[bytes], list[bytes | None]]] = defaultdict(lambda: ([], []))
        self._large: set[bytes] = set()
        self._use_stride(1)
        self._seen, self._paced_at = 0, now

    def count_writes(self, batch: Sequence[ops.Op]) -> None:
        for op in batch:
            if type(op) is ops.Once:
                op = op.op
            if op.traits.on != "keys":
                self._count_subject(op)
            elif not op.values:
                self._count_keys(op.db, op.keys, (None,) * len(op.keys), random() < self._chance)
            elif random() < self._chance or len(op.keys) > WHOLE:
                self._sample(op.db, op.keys, op.values)
            elif (len(op.values[0]) if len(op.values) == 1 else sum(map(len, op.values))) >= LARGE_BYTES:
                self._count_large(op.db, op.keys, op.values)

    def count_reads(self, batch: Sequence[ops.Op], done: ops.Done) -> ops.Done:
        """Returns the callback to use in place of `done`. Most batches are not sampled, and get `done` itself."""
        if random() < self._chance:
            return partial(self._count_results, batch, True, done)
        for op in batch:
            if op.traits.on != "keys" or len(op.keys) > WHOLE or (self._large and not self._large.isdisjoint(op.keys)):
                return partial(self._count_results, batch, False, done)
        return done if len(batch) <= WHOLE else partial(self._count_results, batch, False, done)

    def tick(self, now: float) -> None:
        """Brings the counts up to date."""
        self._count_samples()
        self.requests.tick(now)
        self.bytes.tick(now)
        if (seconds := now - self._paced_at) >= 1:
            self._use_stride(int(self._seen / seconds / STEADY_SAMPLES))
            self._seen, self._paced_at = 0, now

    def measured(self, sizes: dict[tuple[int, bytes], int | None]) -> None:
        """Updates `biggest` with sizes that were just measured. `None` means that the key is gone."""
        known = self.biggest | sizes
        self.biggest, self._least = {key: size for key, size in known.items() if size}, 0

    def _count_subject(self, op: ops.Op) -> None:
        """Counts a topic's messages or a limiter's checks. These are not sampled."""
        if op.values:
            name = op.traits.on, 0, (op.subject or b"")[:NAME_BYTES]
            self.requests.add(name, len(op.values))
            self.bytes.add(name, sum(map(len, op.values)))
        elif op.traits.on == "limiter":
            self.requests.add(("limiter", 0, op.subject or b""), 1)

    def _count_results(self, batch: Sequence[ops.Op], chosen: bool, done: ops.Done, results: list[Any]) -> None:
        done(results)
        try:
            for op, result in zip(batch, results):  # noqa: B905
                if op.traits.on == "keys":
                    found = (None,) * len(op.keys) if isinstance(result, Error) else op.values_read(result)
                    self._count_keys(op.db, op.keys, found, chosen if len(batch) <= WHOLE else random() < self._chance)
                else:
                    self._count_subject(op)
        except Exception:
            log_fault()

    def _count_keys(self, db: int, keys: Sequence[bytes], values: Sequence[bytes | None], chosen: bool) -> None:
        if chosen or len(keys) > WHOLE:
            self._sample(db, keys, values)
        elif len(keys) != 1 or len(values[0] or b"") >= LARGE_BYTES:
            self._count_large(db, keys, values)

    def _count_large(self, db: int, keys: Sequence[bytes], values: Sequence[bytes | None]) -> Sequence[bytes | None]:
        """Counts each large value exactly. Returns the values with `None` in place of those."""
        if max(map(len, filter(None, values)), default=0) < LARGE_BYTES:
            return values
        for key, value in zip(keys, values, strict=True):
            if value and len(value) >= LARGE_BYTES:
                self.bytes.add(("key", db, key[:NAME_BYTES]), len(value))
                self._note_size(db, key, len(value))
                if len(self._large) >= LARGE_KEYS:
                    self._large.pop()
                self._large.add(key[:NAME_BYTES])
        return [None if len(value or b"") >= LARGE_BYTES else value for value in values]

    def _sample(self, db: int, keys: Sequence[bytes], values: Sequence[bytes | None]) -> None:
        if len(keys) != 1 or len(values[0] or b"") >= LARGE_BYTES:
            values = self._count_large(db, keys, values)
        if len(keys) > WHOLE:
            places = slice(int(random() * self._stride), None, self._stride)
            keys, values = keys[places], values[places]
        sampled_keys, sampled_values = self._sampled[db]
        sampled_keys += keys
        sampled_values += values
        self._seen += len(keys) * self._stride
        self._room -= len(keys)
        if self._room <= 0:
            self._count_samples()
            self._use_stride(2 * self._stride)

    def _use_stride(self, stride: int) -> None:
        self._stride = stride | 1  # odd, since an even stride aliases with many access patterns
        self._chance, self._room = 1 / self._stride, SAMPLES

    def _count_samples(self) -> None:
        while self._sampled:
            db, (keys, values) = self._sampled.popitem()
            sizes = dict.fromkeys(keys, 0)
            for key, value in zip(keys, values):  # noqa: B905
                if value:
                    sizes[key] += len(value)
                    if len(value) > self._least:
                        self._note_size(db, key, len(value))
            for hot, weights in ((self.requests, Counter(keys)), (self.bytes, sizes)):
                top = heapq.nlargest(TOP, weights.items(), _size)
                for key, weight in top:
                    hot.add(("key", db, key[:NAME_BYTES]), weight * self._stride)
                hot.add_nameless((sum(weights.values()) - sum(map(_size, top))) * self._stride)

    def _note_size(self, db: int, key: bytes, size: int) -> None:
        if size > self._least:
            self.biggest[db, key] = size
            if len(self.biggest) > 2 * BIGGEST:
                self.biggest = dict(heapq.nlargest(BIGGEST, self.biggest.items(), _size))
                self._least = min(self.biggest.values())
