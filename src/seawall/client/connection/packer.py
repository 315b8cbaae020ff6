"""Encodes a client's commands, and parses the node's frames."""

# mypyc: compile

from typing import Any, Final, final

from librt.strings import BytesWriter
from mypy_extensions import i64

from seawall.wire import resp

LARGE_BYTES: Final = 64 * 1024
"""An argument of this size is sent as it is, since copying it would cost more than a write of its own."""

_FED_AT_ONCE_BYTES: Final = 16 * 1024


@final
class Packer:
    """The commands that wait to be written to a connection, encoded."""

    __slots__ = ("_large", "_large_bytes", "_writer")

    def __init__(self) -> None:
        self._writer = BytesWriter()
        self._large: list[tuple[int, bytes]] = []  # each with its place among the writer's bytes
        self._large_bytes: i64 = 0

    def size(self) -> i64:
        return len(self._writer) + self._large_bytes

    def begin(self, name: bytes, arguments: i64) -> None:
        """Starts a command. Add that many arguments next."""
        resp.write_header(self._writer, b"*", arguments + 1)
        self.add_bytes(name)

    def add_bytes(self, argument: bytes) -> None:
        writer = self._writer
        if len(argument) < LARGE_BYTES:
            resp.write_bulk(writer, argument)
            return
        resp.write_header(writer, b"$", len(argument))
        self._large.append((len(writer), argument))
        self._large_bytes += len(argument)
        writer.write(b"\r\n")

    def add_number(self, argument: int) -> None:
        self.add_bytes(str(argument).encode() if argument else b"0")

    def add_all(self, arguments: list[Any]) -> None:
        """Adds arguments that are bytes, integers or text."""
        for argument in arguments:
            if isinstance(argument, bytes):
                self.add_bytes(argument)
            elif isinstance(argument, int):
                self.add_number(argument)
            else:
                self.add_bytes(argument.encode())

    def truncate(self, size: i64) -> None:
        """Takes back the commands that were added since `size()` gave this."""
        large = self._large
        while large and large[-1][0] + self._large_bytes > size:
            self._large_bytes -= len(large.pop()[1])
        self._writer.truncate(size - self._large_bytes)

    def take(self) -> list[bytes]:
        """Empties it, and returns the pieces to write, in order."""
        if not len(self._writer):
            return []
        data, self._writer = self._writer.getvalue(), BytesWriter()
        if not self._large:
            return [data]
        pieces: list[bytes] = []
        start = 0
        for place, argument in self._large:
            pieces.append(data[start:place])
            pieces.append(argument)
            start = place
        pieces.append(data[start:])
        self._large, self._large_bytes = [], 0
        return pieces


def packed(name: bytes, arguments: list[Any]) -> bytes:
    """One command by itself."""
    packer = Packer()
    packer.begin(name, len(arguments))
    packer.add_all(arguments)
    return b"".join(packer.take())


def parsed(reader: Any, data: bytes) -> list[Any]:
    """Feeds the bytes to a `hiredis.Reader`, and returns the frames that they complete.

    hiredis moves the rest of its buffer to the front after each KiB that it parses, so it is fed a little at a time.
    """
    frames: list[Any] = []
    start: i64 = 0
    size: i64 = len(data)
    while start < size:
        count = min(size - start, _FED_AT_ONCE_BYTES)
        reader.feed(data, start, count)
        start += count
        while (frame := reader.gets()) is not False:
            frames.append(frame)
    return frames
