"""Cuts a stream of bytes into lines, or into the items of a JSON array, however the bytes arrive.

A splitter holds one unfinished line or item, of bounded length.
"""

import re
from codecs import BOM_UTF8

from seawall.base.names import shown

FILLER = BOM_UTF8 + b" \t\r\n"
"""The bytes that may come before, between and after arrays."""

_OPEN_STRING = rb'"[^"\\]*(?:\\.[^"\\]*)*'
_PLAIN = rb'[^"\[\]{}]*'


def _contents(levels: int) -> bytes:
    """A pattern for what lies between two brackets, with up to so many levels of brackets inside."""
    nested = rb"|[\[{]%b[\]}]" % _contents(levels - 1) if levels else b""
    return b'%b(?:(?:%b"%b)%b)*' % (_PLAIN, _OPEN_STRING, nested, _PLAIN)


# A whole object, if it is shallow and ends in this chunk, which saves a step for each token in it; or a string, whose
# closing quote the chunk may lack; or a mark that gives the array its shape.
_TOKEN = re.compile(
    rb'\{%b(?P<whole>[\]}])|%b(?:"|(?P<unclosed>\\?)\Z)|[\[\]{},]' % (_contents(3), _OPEN_STRING), re.DOTALL
)
_QUOTE, _COMMA, _OPEN_ARRAY, _CLOSE_ARRAY, _OPEN_OBJECT = b'",[]{'


class Splitter:
    """A line ends with LF, CRLF or CR, or with the stream. A byte-order mark at the start is not part of a line."""

    fault = None
    """Always `None`, since any bytes can be cut into lines. It matches `ItemSplitter.fault`."""

    def __init__(self, limit: int) -> None:
        self._limit = limit + len(BOM_UTF8)
        self._unfinished = bytearray()
        self._after_cr = False
        self._at_start = True

    def feed(self, chunk: bytes) -> list[bytes]:
        """The lines that this chunk completes. An empty chunk ends the stream.

        A line past the limit comes out unfinished, and longer than the limit, for the caller to refuse.
        """
        ended = not chunk
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        lines = chunk.splitlines()
        rest = lines.pop() if lines and not chunk.endswith((b"\n", b"\r")) else b""
        if lines and self._unfinished:
            lines[0] = b"".join((self._unfinished, lines[0]))
            self._unfinished.clear()
        self._unfinished += rest
        if len(self._unfinished) > (0 if ended else self._limit):
            lines.append(bytes(self._unfinished))
            self._unfinished.clear()
        if lines and self._at_start:
            lines[0], self._at_start = lines[0].removeprefix(BOM_UTF8), False
        return lines


class ItemSplitter:
    """Splits one JSON array, or several in a row such as an API's pages. Items keep the white space around them.

    It finds only where each item ends, by following strings and brackets. Whoever takes an item checks that it is JSON.
    """

    def __init__(self, limit: int) -> None:
        self.fault: str | None = None
        """What is wrong with the input after the items returned so far, or `None`."""
        self._limit = limit
        self._unfinished = bytearray()
        self._depth = 0
        self._open_string = b""  # what puts the next chunk back inside a string: its quote, and any pending backslash
        self._after_comma = self._found_array = False

    def feed(self, chunk: bytes) -> list[bytes]:
        """The items that this chunk completes. An empty chunk ends the stream.

        An item past the limit comes out unfinished, and longer than the limit, for the caller to refuse.
        """
        if not chunk:
            if self._depth:
                self.fault = "ends before its array does: it was cut short, or a quote or a bracket is missing"
            elif not self._found_array:
                self.fault = "is empty, where a JSON array should be"
            return []
        items: list[bytes] = []
        data, start, self._open_string = self._open_string + chunk, len(self._open_string), b""
        for token in _TOKEN.finditer(data):
            at = token.start()
            mark = data[at]
            if not self._depth:
                if mark != _OPEN_ARRAY or data[start:at].strip(FILLER):
                    break
                self._depth, self._found_array, start = 1, True, at + 1
            elif mark == _QUOTE:
                if token.lastgroup:
                    self._open_string = b'"' + token["unclosed"]
            elif mark in (_OPEN_ARRAY, _OPEN_OBJECT):
                self._depth += not token.lastgroup
            elif self._depth > 1:
                self._depth -= mark != _COMMA
            elif mark in (_COMMA, _CLOSE_ARRAY):
                item, start = b"".join((self._unfinished, data[start:at])), at + 1
                self._unfinished.clear()
                if mark == _COMMA or self._after_comma or item.strip():
                    items.append(item)
                self._after_comma = mark == _COMMA
                self._depth -= mark == _CLOSE_ARRAY
        if self._depth:
            self._unfinished += data[start:]
            if len(self._unfinished) > self._limit:
                items.append(bytes(self._unfinished))
                self._unfinished.clear()
        elif rest := data[start:].lstrip(FILLER):
            where = "goes on after its array" if self._found_array else "is not a JSON array: it starts"
            self.fault = f"{where} with {shown(rest[:40])}"
        return items
