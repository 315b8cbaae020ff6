"""Cuts a stream of bytes into lines, however it arrives. It holds one unfinished line, of bounded length."""

from codecs import BOM_UTF8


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
