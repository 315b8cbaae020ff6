"""Redis's glob patterns, for KEYS, SCAN, PSUBSCRIBE and the operator's rules.

A pattern becomes a regular expression that never backtracks over an earlier `*`, so matching takes at most the product
of the two lengths.
"""

import re
from collections.abc import Callable

from seawall.errors import Invalid

Matcher = Callable[[bytes], object]

MAX_PATTERN = 4096


def matcher(pattern: bytes) -> Matcher:
    if len(pattern) > MAX_PATTERN:
        raise Invalid(f"a pattern may have {MAX_PATTERN} bytes, and this one has {len(pattern)}")
    first, *rest = _between_stars(pattern)
    middle = b"".join(b"(?>.*?%b)" % part for part in rest[:-1] if part)
    last = b".*" + rest[-1] if rest else b""
    return re.compile(first + middle + last, re.DOTALL).fullmatch


def _between_stars(pattern: bytes) -> list[bytes]:
    parts, at = [b""], 0
    while at < len(pattern):
        char, at = pattern[at : at + 1], at + 1
        if char == b"*":
            parts.append(b"")
        elif char == b"?":
            parts[-1] += b"."
        elif char == b"[":
            expression, at = _one_of(pattern, at)
            parts[-1] += expression
        else:
            if char == b"\\" and at < len(pattern):
                char, at = pattern[at : at + 1], at + 1
            parts[-1] += re.escape(char)
    return parts


def _one_of(pattern: bytes, at: int) -> tuple[bytes, int]:
    """Reads a `[...]` whose bracket is just before `at`. As in Redis, the pattern's end also closes it."""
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
