"""Redis's glob patterns, for KEYS, SCAN, PSUBSCRIBE and the operator's rules.

A pattern becomes a regular expression that never backtracks over an earlier `*`, so matching takes at most the product
of the two lengths.
"""

import re
from collections.abc import Callable, Iterator

from seawall.errors import Invalid

Matcher = Callable[[bytes], object]

MAX_PATTERN_BYTES = 4096

_ORDINARY = re.compile(rb"[^*?[\\]+")
_STAR = b".*"


def check(pattern: bytes) -> None:
    """Raises `Invalid` if the pattern is too long. Any other bytes are a pattern."""
    if len(pattern) > MAX_PATTERN_BYTES:
        raise Invalid(f"a pattern may have {MAX_PATTERN_BYTES} bytes, and this one has {len(pattern)}")


def matcher(pattern: bytes) -> Matcher:
    """Compiles a pattern to a function whose result is true for a name that matches in full."""
    check(pattern)
    between_stars = [b""]
    for text, wildcard in _pieces(pattern):
        if wildcard == _STAR:
            between_stars.append(b"")
        else:
            between_stars[-1] += wildcard or re.escape(text)
    first, *rest = between_stars
    middle = b"".join(b"(?>.*?%b)" % part for part in rest[:-1] if part)
    last = b".*" + rest[-1] if rest else b""
    return re.compile(first + middle + last, re.DOTALL).fullmatch


def literal_runs(pattern: bytes) -> list[bytes]:
    """The text before, between and after the wildcards. Every match starts with the first and ends with the last."""
    runs = [b""]
    for text, wildcard in _pieces(pattern):
        if wildcard:
            runs.append(b"")
        else:
            runs[-1] += text
    return runs


def _pieces(pattern: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yields `(text, b"")` for each literal piece, and `(b"", regular expression)` for each wildcard."""
    at = 0
    while at < len(pattern):
        if ordinary := _ORDINARY.match(pattern, at):
            at = ordinary.end()
            yield ordinary[0], b""
            continue
        char, at = pattern[at : at + 1], at + 1
        if char == b"*":
            yield b"", _STAR
        elif char == b"?":
            yield b"", b"."
        elif char == b"[":
            expression, at = _one_of(pattern, at)
            yield b"", expression
        else:  # a backslash, which at the very end stands for itself
            yield pattern[at : at + 1] or char, b""
            at += 1


def _one_of(pattern: bytes, at: int) -> tuple[bytes, int]:
    """Parses a `[...]` whose bracket is just before `at`. Returns its regular expression, and the index after it.

    As in Redis, the end of the pattern also closes it.
    """
    negated = pattern[at : at + 1] == b"^"
    at += negated
    ranges = []
    while at < len(pattern) and pattern[at] != ord("]"):
        if pattern[at] == ord("\\") and at + 1 < len(pattern):
            low = high = pattern[at + 1]
            at += 2
        elif at + 2 < len(pattern) and pattern[at + 1] == ord("-"):
            low, high = sorted((pattern[at], pattern[at + 2]))
            at += 3
        else:
            low = high = pattern[at]
            at += 1
        ranges.append(rb"\x%02x-\x%02x" % (low, high))
    if not ranges:
        return b"." if negated else b"(?!)", at + 1
    return b"[%b%b]" % (b"^" * negated, b"".join(ranges)), at + 1
