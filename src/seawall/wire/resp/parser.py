"""Parses commands with hiredis, which is made for replies: it takes any type at any depth, and trusts every header.

So it is given no bytes that could hold a huge header, and its result counts only if it is all arrays of bulk strings.
It keeps nothing between calls, so one parser serves all the connections of a loop.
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
    __slots__ = ("_reader",)

    def __init__(self) -> None:
        self._reader: Any = hiredis.Reader()

    def one(self, data: bytes) -> list[Command]:
        """The command, if the bytes are exactly one."""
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
        """The commands that the bytes plainly start with, and how many bytes those take. It may find too few.

        They are parsed as one array, which hiredis does four times as fast as it gives them singly.
        """
        if not data.startswith(b"*") or _may_hold_huge_header(data):
            return [], 0
        later = data.count(b"\r\n*")
        if later and data.endswith(b"\r\n") and (commands := self._exactly(later + 1, data, len(data))):
            return commands, len(data)
        last = data.rfind(b"\r\n*") + 2
        return (commands, last) if later and (commands := self._exactly(later, data, last)) else ([], 0)

    def _exactly(self, count: int, data: bytes, size: int) -> list[Command]:
        """The commands, if so many fill the first `size` bytes."""
        reader = self._reader
        reader.feed(b"*%d\r\n" % count)
        reader.feed(data, 0, size)
        try:
            commands: list[Command] = reader.gets()
            if commands and not reader.has_data() and all(commands) and set(map(type, commands)) == {list}:
                # If no argument looks like a header, counting headers shows that each is of its kind and in its place.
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
        """The command at the start of the buffer, whose headers have all been checked."""
        reader: Any = self._reader if size < _KEPT_BUFFER_BYTES else hiredis.Reader()
        reader.feed(buffer, 0, size)
        command: Command = reader.gets()
        return command


def _may_hold_huge_header(data: bytes) -> bool:
    if any(map(data.__contains__, b"%~>|")):
        return _HUGE_HEADER in data.translate(_SHAPE)
    return _HUGE_ARRAY.search(data) is not None  # a third of the time, for the usual bytes
