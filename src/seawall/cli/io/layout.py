"""Decides whether the input is one JSON array or a series of lines, before anything is sent.

An input that starts with `[` may be an array, JSON Lines whose lines are arrays, or text such as `[INFO] ready`. Its
first line, and the first byte after that line, decide. docs/cli.md has the rules as a table.
"""

import re

from seawall.base.limits import MAX_VALUE_BYTES
from seawall.cli.display.terminal import say
from seawall.cli.io.files import Source
from seawall.cli.io.splitters import FILLER
from seawall.cli.options import Format
from seawall.errors import Invalid

QUIET_S = 1.0
"""A pipe that stays open and silent for this long after a whole line is taken to be a live stream."""
CHOICES = "--format array to publish each item of an array, or --format json to publish each line whole"

_HEAD_BYTES = 1024
_LINES_SUFFIXES = (".jsonl", ".ndjson")
_LINE_END = re.compile(rb"[\r\n]")
_SCALAR = rb"(-?\d+(\.\d+)?([eE][+-]?\d+)?|true|false|null)"
# Brackets around one number or nothing count only if the line ends there: dmesg's `[ 0.25] ready` is text.
_OPENS_ARRAY = re.compile(rb'\[\s*([\[{"]|%b\s*,|%b?\s*(\]\s*)?$)' % (_SCALAR, _SCALAR))
_OPENS_RECORDS = re.compile(rb"\[\s*[{\]]")


class _Opening:
    """A summary of the input's first line that is not blank. Its size is bounded, however long the line is."""

    def __init__(self) -> None:
        self.head = self.last_byte = self.next_byte = b""
        """The line's start, its last byte, and the first byte after it. White space counts as neither."""
        self.line_ended = False
        self.size = 0

    def feed(self, chunk: bytes) -> None:
        self.size += len(chunk)
        if not self.line_ended:
            line, *rest = _LINE_END.split(chunk if self.head else chunk.lstrip(FILLER), maxsplit=1)
            self.head += line[: _HEAD_BYTES - len(self.head)]
            self.last_byte = line.rstrip()[-1:] or self.last_byte
            self.line_ended, chunk = bool(rest), b"".join(rest)
        self.next_byte = self.next_byte or chunk.lstrip()[:1]


async def is_array(source: Source, format: Format, keyed: bool) -> bool:
    """Reads ahead as far as it must. Raises `Invalid` if the input could be either. `keyed` says there is a --key."""
    if format in (Format.ARRAY, Format.TEXT):
        return format is Format.ARRAY
    if not keyed and (format is Format.JSON or source.name.lower().endswith(_LINES_SUFFIXES)):
        return False
    opening, ended, said_why = _Opening(), False, False
    while not ended and opening.size <= MAX_VALUE_BYTES:
        if (chunk := await source.peek(QUIET_S)) is not None:
            opening.feed(chunk)
            ended = not chunk
        if not opening.head:
            continue
        if keyed or not opening.head.startswith(b"["):  # a line that is an array has no field to be its key
            return opening.head.startswith(b"[")
        if not (opening.line_ended or ended):
            continue
        if not _OPENS_ARRAY.match(opening.head):
            return False
        if opening.last_byte != b"]" or opening.next_byte in (b",", b"]", b"}"):
            return True
        if opening.next_byte or (chunk is None and not _OPENS_RECORDS.match(opening.head)):
            return False
        if chunk is None and not said_why:
            say(f"Waiting for a second line or the end, to tell an array from JSON Lines. Or pass {CHOICES}.")
            said_why = True
    if not _OPENS_ARRAY.match(opening.head):
        return False
    if not ended or _OPENS_RECORDS.match(opening.head) or source.name.lower().endswith(".json"):
        return True
    raise Invalid(
        f"{source.name} is ambiguous: its only line is a JSON array, which may be one message or a list of them: "
        f"pass {CHOICES}"
    )
