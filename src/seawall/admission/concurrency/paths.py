"""Tells an application's routes apart by their paths alone, in bounded memory.

A segment that looks like an id, or has too many siblings to be a fixed name, stands for any.
"""

import re

from seawall.admission.concurrency.latency_classes import Rank, Route

DEPTH, MAX_SIBLINGS, MAX_NAMES = 5, 64, 1024
FORGET_AFTER_S = 60.0

_LIKE_AN_ID = re.compile(r"\d+$|(?=.*\d).{5}|.{33}", re.DOTALL)


class Paths:
    def __init__(self) -> None:
        self._routes: dict[tuple[str, bool, Rank], Route] = {}
        self._children: dict[str, set[str]] = {}
        self._names = 0
        self._crowded_since: float | None = None

    def route(self, path: str, reads: bool, rank: Rank, now: float) -> Route:
        if self._crowded_since is not None and now - self._crowded_since > FORGET_AFTER_S:
            # A scanner's paths must not keep out real ones for good. The busy ones are soon learnt again.
            self._routes = {key: route for key, route in self._routes.items() if now - route.sorted_at < FORGET_AFTER_S}
            self._children, self._names, self._crowded_since = {}, 0, None
        shape = ""
        for segment in path.split("/", DEPTH + 1)[1 : DEPTH + 1]:
            if segment not in self._children.get(shape, ()) and not self._learn(shape, segment, now):
                segment = "*"
            shape += "/" + segment
        key = shape, reads, rank
        return self._routes.get(key) or self._routes.setdefault(key, Route(rank))

    def _learn(self, parent: str, segment: str, now: float) -> bool:
        if _LIKE_AN_ID.match(segment):
            return False
        if self._names >= MAX_NAMES or len(self._children.get(parent, ())) >= MAX_SIBLINGS:
            if self._crowded_since is None:
                self._crowded_since = now
            return False
        self._children.setdefault(parent, set()).add(segment)
        self._names += 1
        return True
