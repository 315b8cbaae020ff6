"""Socket options and system calls that asyncio's transports do not offer."""

import asyncio
import contextlib
import socket
from collections.abc import Sequence

from seawall.base.limits import KIB

UNSENT_IN_KERNEL_BYTES = 128 * KIB


def send_what_fits(sock: socket.socket, frames: Sequence[bytes | memoryview]) -> list[bytes | memoryview]:
    """Writes frames past an empty transport, in one system call and without copying them. Returns what is left.

    `Transport.writelines` would do, but some Pythons, such as 3.12.1 and 3.13.0, report no full socket from it.
    """
    try:
        taken = sock.sendmsg(frames)
    except OSError:  # the socket is full; or it is broken, which the transport will find and handle
        taken = 0
    for at, frame in enumerate(frames):
        if taken < len(frame):
            return [memoryview(frame)[taken:], *frames[at + 1 :]]
        taken -= len(frame)
    return []


def fit_for_feeds(transport: asyncio.Transport) -> None:
    """Limits the kernel's unsent bytes, and turns on TCP keepalive, which finds a dead peer in about 30 s.

    Events that are already in the kernel's buffer cannot be dropped or conflated by a receiver's policy.
    """
    sock = transport.get_extra_info("socket")
    with contextlib.suppress(OSError, AttributeError):  # not TCP, or not on this system
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, UNSENT_IN_KERNEL_BYTES)
        for option, value in ((socket.TCP_KEEPIDLE, 10), (socket.TCP_KEEPINTVL, 5), (socket.TCP_KEEPCNT, 4)):
            sock.setsockopt(socket.IPPROTO_TCP, option, value)
