"""16,000 connections at once, and a client that was there before them."""

import contextlib
import select
import socket
import statistics
import time
from pathlib import Path

from bench.scenario import Figures, Scenario, Target, each, figure, ratio
from bench.servers import LOOPBACK, running

SIZE, AT_ONCE, PATIENCE = 16_000, 50, 20
PING = b"PING\r\n"


def overflows() -> int:
    names, values = (line.split() for line in Path("/proc/net/netstat").read_text().splitlines()[:2])
    return int(values[names.index("ListenOverflows")])


def mob(name: str) -> Figures:
    with running(name) as server, select.epoll() as poller, contextlib.ExitStack() as stack:
        resident = stack.enter_context(socket.create_connection((LOOPBACK, server.port)))
        resident.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        resident.sendall(PING)
        resident.recv(64)
        asked, waits = [], []
        sockets, ended, answered, dropped, start = {}, 0, 0, overflows(), time.monotonic()
        while ended < SIZE and (now := time.monotonic()) < start + PATIENCE:
            if select.select([resident], [], [], 0)[0]:
                waits += [now - asked[len(waits) + n] for n in range(resident.recv(65_536).count(b"\n"))]
            if not asked or now - asked[-1] > 0.002:
                asked.append(now)
                resident.sendall(PING)
            for _ in range(min(AT_ONCE, SIZE - len(sockets))):
                sock = stack.enter_context(socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK))
                sock.connect_ex((LOOPBACK, server.port))
                sockets[sock.fileno()] = sock
                poller.register(sock, select.EPOLLOUT)
            # A few at a time, or this loop's own delay would be charged to the resident.
            for number, event in poller.poll(0 if len(sockets) < SIZE else 0.002, 2 * AT_ONCE):
                with contextlib.suppress(OSError):
                    if event & select.EPOLLOUT:
                        sockets[number].send(PING)
                        poller.modify(number, select.EPOLLIN)
                        continue
                    answered += sockets[number].recv(64) == b"+PONG\r\n"
                ended += 1
                poller.unregister(number)
        return {
            "seconds": time.monotonic() - start,
            "unanswered": SIZE - answered,
            "overflows": overflows() - dropped,
            "resident's p99 ms": 1000 * statistics.quantiles(waits, n=100, method="inclusive")[-1],
            "peak MB": server.peak_mb(),
        }


SCENARIO = Scenario(
    "mob",
    "16,000 connections are opened as fast as one core can, and each sends a PING. So does an earlier one, every 2 ms.",
    each(["seawall", "valkey"], mob),
    [
        Target("time, over Valkey's", ratio("seconds"), "at most", 1.5),
        Target("the earlier client's p99, ms", figure("resident's p99 ms"), "under", 100),
        Target("peak MB", figure("peak MB"), "at most", 200),
        Target("overflows of the listen queue, at worst", figure("overflows"), over_rounds=max),
    ],
)
