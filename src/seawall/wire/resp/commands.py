"""Turns the bytes that a client sends into commands, within the limits.

The fast path gives whole reads to `Parser`. Anything that it does not take, such as a command split between two reads,
is "measured": its headers are checked one by one, and it is parsed once it is whole and within the limits.
"""

import re

from seawall.base.limits import MAX_ARGUMENTS, MAX_INLINE_BYTES, MAX_REQUEST_BYTES, MAX_VALUE_BYTES
from seawall.base.quantities import format_size
from seawall.errors import ProtocolError
from seawall.wire.resp.parser import Command, Parser

_SMALL = 1024
_ARRAY = re.compile(rb"\*(0|-?[1-9]\d{0,17})\r\n")
_BULK = re.compile(rb"\$(0|[1-9]\d{0,17})\r\n")
_HEADER_SO_FAR = re.compile(rb"[*$]-?\d{0,18}\r?")

_WORD = re.compile(
    rb"""([^\s"']*+)(?:"((?:[^"\\]|\\.)*+)"|'((?:\\'|[^'])*+)')?(?:\s+|\Z)""",
    re.DOTALL,
)
_ESCAPE = re.compile(rb"\\(?:x([0-9a-fA-F]{2})|(.))", re.DOTALL)
_ESCAPED = {b"n": b"\n", b"r": b"\r", b"t": b"\t", b"b": b"\b", b"a": b"\a"}
_HTTP = re.compile(rb"[A-Z]+ \S+ HTTP/\d\.\d|(?i:host:|post\s).*", re.DOTALL)


class CommandReader:
    """Parses one connection's input. After a protocol error, `failure` is set and the connection must end.

    `max_request` is the largest command, in bytes. While it is lowered, before AUTH, every command is measured.
    """

    __slots__ = ("_buffer", "_measured", "_parser", "_unmeasured", "failure", "max_request", "read_again", "unfinished")

    def __init__(self, parser: Parser, max_request: int = MAX_REQUEST_BYTES) -> None:
        self.max_request = max_request
        self.failure: ProtocolError | None = None
        self.unfinished = False
        """Whether the last read ended in a protocol error, or in the middle of a command."""
        self.read_again = False
        """Whether to read again, with no new bytes, once the commands so far have run."""
        self._parser = parser
        self._buffer = bytearray()
        self._measured = 0  # how far into the first command of the buffer its headers are checked
        self._unmeasured = 0  # how many of its arguments lie past that

    @property
    def buffered(self) -> int:
        """How many bytes are kept of commands that have not been returned."""
        return len(self._buffer)

    def discard(self) -> None:
        self._consume(len(self._buffer))

    def read(self, data: bytes) -> list[Command]:
        """Returns the commands that `data` completes, up to the first protocol error."""
        if self._buffer:
            self._buffer += data
            commands = self._measured_commands(1 if self.max_request == MAX_REQUEST_BYTES else MAX_ARGUMENTS)
            if not commands or self.max_request != MAX_REQUEST_BYTES:
                return commands
            data = bytes(self._buffer)
            self._buffer.clear()
            self.unfinished = False
            return commands + self.read(data) if data else commands

        if self.max_request == MAX_REQUEST_BYTES:
            if len(data) < _SMALL and (commands := self._parser.one(data)):
                return commands
            commands, used = self._parser.many(data)
            if used == len(data):
                return commands
            self._buffer += memoryview(data)[used:]
            return commands + self._measured_commands()
        self._buffer += data
        return self._measured_commands()

    def _measured_commands(self, limit: int = MAX_ARGUMENTS) -> list[Command]:
        commands: list[Command] = []
        self.read_again = False
        try:
            while self._buffer and len(commands) < limit:
                command = self._next_array() if self._buffer[0] == ord("*") else self._next_line()
                if command is None:
                    break
                if command:
                    commands.append(command)
        except ProtocolError as failure:
            # An AUTH among the commands before it may lift the limit that this one broke.
            self.read_again = bool(commands) and self.max_request != MAX_REQUEST_BYTES
            if not self.read_again:
                self.failure = failure.with_traceback(None)  # a traceback would form a cycle with this reader
                self.discard()
        self.unfinished = bool(self._buffer or self.failure)
        return commands

    def _next_line(self) -> Command | None:
        """Takes an inline command from the buffer. Returns `None` if it is incomplete, and `[]` for a blank line."""
        end = self._buffer.find(b"\n", self._measured)
        if (end if end >= 0 else len(self._buffer)) > min(MAX_INLINE_BYTES, self.max_request):
            raise ProtocolError("too big inline request")
        if end < 0:
            self._measured = len(self._buffer)
            return None
        line = bytes(self._buffer[:end])
        self._consume(end + 1)
        return split_line(line)

    def _next_array(self) -> Command | None:
        """Takes a command from the buffer. Returns `None` if it is incomplete, and `[]` for an empty array."""
        buffer = self._buffer
        if not self._measured:
            header = _ARRAY.match(buffer)
            if not header:
                self._incomplete_header("invalid multibulk length")
                return None
            self._measured, self._unmeasured = header.end(), int(header[1])
            if self._unmeasured > MAX_ARGUMENTS:
                raise ProtocolError(f"invalid multibulk length: a command may have {MAX_ARGUMENTS:,} arguments")
            if self._unmeasured <= 0:
                self._consume(self._measured)
                return []
        while self._unmeasured:
            if not self._measure_argument():
                return None
        command = self._parser.measured(buffer, self._measured)
        self._consume(self._measured)
        return command

    def _measure_argument(self) -> bool:
        """Checks the next argument against the limits. Returns false if it has not all arrived."""
        buffer, at = self._buffer, self._measured
        header = _BULK.match(buffer, at)
        if not header:
            if at < len(buffer) and buffer[at] != ord("$"):
                raise ProtocolError(f"expected '$', got {chr(buffer[at])!a}")
            self._incomplete_header("invalid bulk length")
            return False
        length = int(header[1])
        end = header.end() + length + 2
        if length > MAX_VALUE_BYTES:
            raise ProtocolError(f"invalid bulk length: a value may have {format_size(MAX_VALUE_BYTES)}")
        if end > self.max_request:
            when = "" if self.max_request == MAX_REQUEST_BYTES else " before AUTH"
            raise ProtocolError(f"too big request: a command may have {format_size(self.max_request)}{when}")
        if end > len(buffer):
            return False
        if not buffer.startswith(b"\r\n", end - 2):
            raise ProtocolError("invalid CRLF in request: a bulk string is not as long as its header says")
        self._measured = end
        self._unmeasured -= 1
        return True

    def _incomplete_header(self, fault: str) -> None:
        """Raises `fault`, unless the rest of the buffer could be the start of a valid header."""
        if self._measured < len(self._buffer) and not _HEADER_SO_FAR.fullmatch(self._buffer, self._measured):
            raise ProtocolError(fault)

    def _consume(self, size: int) -> None:
        del self._buffer[:size]
        self._measured = self._unmeasured = 0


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
