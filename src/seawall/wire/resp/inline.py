"""Inline commands: lines of words, as typed into `nc`."""

import re

from seawall.errors import ProtocolError

_WORD = re.compile(
    rb"""([^\s"']*+)(?:"((?:[^"\\]|\\.)*+)"|'((?:\\'|[^'])*+)')?(?:\s+|\Z)""",
    re.DOTALL,
)
_ESCAPE = re.compile(rb"\\(?:x([0-9a-fA-F]{2})|(.))", re.DOTALL)
_ESCAPED = {b"n": b"\n", b"r": b"\r", b"t": b"\t", b"b": b"\b", b"a": b"\a"}
_HTTP = re.compile(rb"[A-Z]+ \S+ HTTP/\d\.\d|(?i:host:|post\s).*", re.DOTALL)


class HttpRequest(ProtocolError):
    """The peer sent HTTP. Any web page can make a browser send that here, so none of it may run as a command."""


def split_line(line: bytes) -> list[bytes]:
    """Returns the words of an inline command, as typed into `nc`. Quotes and escapes are resolved as Redis does."""
    line = line.strip()
    if _HTTP.fullmatch(line):
        raise HttpRequest("this port speaks RESP, not HTTP")
    words, at = [], 0
    while at < len(line):
        match = _WORD.match(line, at)
        if not match:
            raise ProtocolError("unbalanced quotes in request")
        bare, double, single = match.groups(b"")
        words.append(bare + _ESCAPE.sub(_unescape, double) + single.replace(b"\\'", b"'"))
        at = match.end()
    return words


def _unescape(match: re.Match[bytes]) -> bytes:
    return bytes([int(match[1], 16)]) if match[1] else _ESCAPED.get(match[2], match[2])
