"""The frames that wait for room in a socket."""

from collections import deque

from seawall.base.limits import KIB

JOIN_BELOW_BYTES = 64 * KIB
"""Copying less than this into one write costs less than a write for each frame."""
MAX_PIECE_BYTES = 4 * JOIN_BELOW_BYTES
"""A larger frame is written in parts. TLS would encrypt, and so copy, all of it at once."""


class Outbox(deque[bytes | memoryview]):
    """A queue of frames, kept by reference. Small frames leave joined together, and large ones in parts."""

    __slots__ = ()

    def take(self) -> bytes | memoryview:
        """Removes and returns the bytes for the next write. The outbox must not be empty."""
        pieces, size = [], 0
        while self and size < JOIN_BELOW_BYTES:
            piece = self.popleft()
            if len(piece) > MAX_PIECE_BYTES:
                self.appendleft(memoryview(piece)[2 * JOIN_BELOW_BYTES :])
                piece = memoryview(piece)[: 2 * JOIN_BELOW_BYTES]
            pieces.append(piece)
            size += len(piece)
        return b"".join(pieces) if pieces[1:] else piece
