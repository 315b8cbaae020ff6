"""Finds the patterns that match a name without trying the others.

Each pattern is filed under one piece of literal text that all its matches must have: at their start, at their end, or
anywhere. A name is looked up by its own start, end and substrings, and only the patterns filed there are tried.

The start is preferred, since it takes one look-up. If that place is crowded, as with `user.*.1`, `user.*.2` and so on,
the pattern goes to another. A pattern with no literal text, such as `*` or `[0-9]*`, is tried on every name.
"""

# mypyc: compile

from collections.abc import Iterator
from typing import Final, Literal, final

from seawall.base import glob

MAX_EDGE_BYTES: Final = 64
MAX_INNER_BYTES: Final = 8
"""The longest text that a pattern is filed under. Each length in use costs a look-up, or for inner text a pass."""
CROWDED_AT: Final = 4
"""How many patterns share a place before the next one looks for another."""

_Shape = tuple[Literal["start", "end", "inner"], int]
"""Where in a name the text lies, and its length."""
_Place = tuple[_Shape, bytes]
_Bucket = dict[bytes, glob.Matcher | None]
"""Patterns, each with its matcher once it has been tried. Compiling one costs far more than filing it."""


@final
class GlobIndex:
    """A set of patterns. Adding or removing one takes the same time however many there are."""

    def __init__(self) -> None:
        self._places: dict[bytes, _Place] = {}
        self._tables: dict[_Shape, dict[bytes, _Bucket]] = {}

    def add(self, pattern: bytes) -> None:
        if pattern not in self._places:
            shape, text = self._places[pattern] = self._choose_place(pattern)
            self._tables.setdefault(shape, {}).setdefault(text, {})[pattern] = None

    def discard(self, pattern: bytes) -> None:
        if place := self._places.pop(pattern, None):
            shape, text = place
            table = self._tables[shape]
            del table[text][pattern]
            if not table[text]:
                del table[text]
            if not table:
                del self._tables[shape]

    def matching(self, name: bytes) -> list[bytes]:
        """The patterns that match `name`, in no particular order."""
        found = []
        for bucket in self._buckets_for(name):
            for pattern, matches in bucket.items():
                if matches is None:
                    matches = bucket[pattern] = glob.matcher(pattern)
                if matches(name):
                    found.append(pattern)
        return found

    def _buckets_for(self, name: bytes) -> list[_Bucket]:
        buckets: list[_Bucket] = []
        for (where, length), table in self._tables.items():
            if where != "inner":
                if bucket := table.get(name[:length] if where == "start" else name[-length:]):
                    buckets.append(bucket)
            elif len(table) < len(name):
                buckets += [bucket for text, bucket in table.items() if text in name]
            else:
                buckets += [table[text] for text in set(_substrings(name, length)) if text in table]
        return buckets

    def _choose_place(self, pattern: bytes) -> _Place:
        """The first place that is not crowded, or else the least crowded."""
        best: _Place = ("start", 0), b""
        fewest: int | None = None
        for shape, text in _places_for(pattern):
            sharing = len(self._tables.get(shape, {}).get(text, ()))
            if sharing < CROWDED_AT:
                return shape, text
            if fewest is None or sharing < fewest:
                best, fewest = (shape, text), sharing
        return best


def _places_for(pattern: bytes) -> Iterator[_Place]:
    """Everywhere that a pattern could be filed, the cheapest to look up first."""
    runs = glob.literal_runs(pattern)
    if start := runs[0][:MAX_EDGE_BYTES]:
        yield ("start", len(start)), start
    if end := runs[-1][-MAX_EDGE_BYTES:]:
        yield ("end", len(end)), end
    for run in sorted(filter(None, runs), key=len, reverse=True):
        length = min(len(run), MAX_INNER_BYTES)
        for text in _substrings(run, length):
            yield ("inner", length), text


def _substrings(text: bytes, length: int) -> list[bytes]:
    return [text[at : at + length] for at in range(len(text) - length + 1)]
