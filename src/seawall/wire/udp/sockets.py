"""Opens a UDP socket, for the node or for a client."""

import contextlib
import socket
from collections.abc import Iterator


@contextlib.contextmanager
def new_socket(family: int, buffer_option: int, buffer_bytes: int) -> Iterator[socket.socket]:
    """A non-blocking socket for the block to set up. It is closed if the block raises, and otherwise stays open."""
    with contextlib.ExitStack() as undo:
        sock = undo.enter_context(socket.socket(family, socket.SOCK_DGRAM))
        sock.setblocking(False)
        with contextlib.suppress(OSError):  # Linux lowers a size that is too large, and other systems refuse it
            sock.setsockopt(socket.SOL_SOCKET, buffer_option, buffer_bytes)
        yield sock
        undo.pop_all()
