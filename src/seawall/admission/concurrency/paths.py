"""Tells an application's routes apart by their paths alone, in bounded memory.

A segment becomes the wildcard `*` if it looks like an id, or has too many siblings to be a fixed name.
"""

import re

from seawall.admission.concurrency.latency_classes import Rank, Route

DEPTH, MAX_SIBLINGS, MAX_NAMES = 5, 64, 1024
"""The segments that count in a path, the names kept below one parent, and the names kept in all."""
FORGET_AFTER_S = 60.0
"""Once the table has been full for this long, it starts again."""

_LIKE_AN_ID = re.compile(r"\d+$|(?=.*\d).{5}|.{33}", re.DOTALL)


class Paths:
    """The tree of path segments that have been seen, and a `Route` for each shape of path."""

    def __init__(self) -> None:
        self._routes: dict[tuple[str, bool, Rank], Route] = {}
        self._children: dict[str, set[str]] = {}
        self._names = 0
        self._crowded_since: float | None = None

    def route(self, path: str, reads: bool, rank: Rank, now: float) -> Route:
        """The route for a request. `reads` is whether its method is GET."""
        if self._crowded_since is not None and now - self._crowded_since > FORGET_AFTER_S:
            # A scanner's paths must not keep out real ones for good. The busy ones are soon learnt again.
            self._routes = {
                key: route for key, route in self._routes.items() if now - route.classified_at < FORGET_AFTER_S
            }
            self._children, self._names, self._crowded_since = {}, 0, None
        shape = ""
        for segment in path.split("/", DEPTH + 1)[1 : DEPTH + 1]:
            if segment not in self._children.get(shape, ()) and not self._learn(shape, segment, now):
                segment = "*"
            shape += "/" + segment
        key = shape, reads, rank
        return self._routes.get(key) or self._routes.setdefault(key, Route(rank))

    def _learn(self, parent: str, segment: str, now: float) -> bool:
        """Adds a segment to the tree. Returns false if it must be a wildcard instead."""
        if _LIKE_AN_ID.match(segment):
            return False
        if self._names >= MAX_NAMES or len(self._children.get(parent, ())) >= MAX_SIBLINGS:
            if self._crowded_since is None:
                self._crowded_since = now
            return False
        self._children.setdefault(parent, set()).add(segment)
        self._names += 1
        return True
