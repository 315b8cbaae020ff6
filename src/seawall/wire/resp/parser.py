"""Parses commands quickly with hiredis.

hiredis is made for replies: it accepts any type at any depth, and allocates whatever a header announces. So it is never
given bytes that could hold a huge header, and its result is used only if it is all arrays of bulk strings.
"""

import re
from functools import reduce
from operator import iadd
from typing import Any

import hiredis

Command = list[bytes]

_SHAPE = bytes.maketrans(b"123456789%~>|", b"000000000****")
_HUGE_HEADER = b"*00000"
_HUGE_ARRAY = re.compile(rb"\*\d{5}")
_NOT_COMMANDS = (hiredis.ProtocolError, TypeError, ValueError)
_STAR, _DOLLAR = b"*$"
_KEPT_BUFFER_BYTES = 1024 * 1024
_pack: Any = hiredis.pack_command


class Parser:
    """Keeps nothing between calls, so one parser serves all the connections of a loop."""

    __slots__ = ("_reader",)

    def __init__(self) -> None:
        self._reader: Any = hiredis.Reader()

    def one(self, data: bytes) -> list[Command]:
        """Returns a list of one command if the bytes are exactly that, and otherwise an empty list."""
        if data.translate(_SHAPE).find(_HUGE_HEADER) < 0:
            reader = self._reader
            reader.feed(data)
            try:
                command = reader.gets()
                if command and _pack(tuple(command)) == data:
                    return [command]
            except _NOT_COMMANDS:
                pass
            self._reader = hiredis.Reader()
        return []

    def many(self, data: bytes) -> tuple[list[Command], int]:
        """Returns the whole commands at the start of the bytes, and their size in bytes.

        It returns none when in doubt, and the caller parses what is left. The commands are parsed as one array, which
        hiredis does four times as fast as one by one.
        """
        if not data.startswith(b"*") or _may_hold_huge_header(data):
            return [], 0
        later = data.count(b"\r\n*")
        if later and data.endswith(b"\r\n") and (commands := self._exactly(later + 1, data, len(data))):
            return commands, len(data)
        last = data.rfind(b"\r\n*") + 2
        return (commands, last) if later and (commands := self._exactly(later, data, last)) else ([], 0)

    def _exactly(self, count: int, data: bytes, size: int) -> list[Command]:
        """Returns the commands if the first `size` bytes are exactly `count` of them, and otherwise an empty list."""
        reader = self._reader
        reader.feed(b"*%d\r\n" % count)
        reader.feed(data, 0, size)
        try:
            commands: list[Command] = reader.gets()
            if commands and not reader.has_data() and all(commands) and set(map(type, commands)) == {list}:
                # If no argument contains what looks like a header, then one `$` header for each argument proves that
                # all of them are bulk strings.
                flat = reduce(iadd, commands, [b""])
                words = b"\r\n".join(flat)
                plain = not ((_STAR in words and b"\r\n*" in words) or (_DOLLAR in words and b"\r\n$" in words))
                if plain and data.count(b"\r\n$", 0, size) == len(flat) - 1:
                    return commands
        except _NOT_COMMANDS:
            pass
        self._reader = hiredis.Reader()
        return []

    def measured(self, buffer: bytearray, size: int) -> Command:
        """Parses the command in the first `size` bytes. The caller must have checked all of its headers."""
        reader: Any = self._reader if size < _KEPT_BUFFER_BYTES else hiredis.Reader()
        reader.feed(buffer, 0, size)
        command: Command = reader.gets()
        return command


def _may_hold_huge_header(data: bytes) -> bool:
    """Whether the bytes hold what looks like the header of an aggregate with a count of five digits or more."""
    if any(map(data.__contains__, b"%~>|")):
        return _HUGE_HEADER in data.translate(_SHAPE)
    return _HUGE_ARRAY.search(data) is not None  # three times as fast, when only arrays are possible
