"""16,000 connections at once, and a client that was there before them."""

import contextlib
import select
import socket
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench.scenario import Figures, Scenario, Target, each, figure, ratio
from bench.servers import LOOPBACK, running

SIZE, AT_ONCE, TIMEOUT_S = 16_000, 50, 20
PING = b"PING\r\n"


def overflows() -> int:
    names, values = (line.split() for line in Path("/proc/net/netstat").read_text().splitlines()[:2])
    return int(values[names.index("ListenOverflows")])


def resident(port: int, over: threading.Event) -> list[float]:
    """On a thread, since opening a connection can hold the mob's loop for milliseconds as free ports run short."""
    asked, waits = [], []
    with socket.create_connection((LOOPBACK, port), TIMEOUT_S) as sock:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while not over.is_set():
            if not asked or time.monotonic() - asked[-1] >= 0.002:
                asked.append(time.monotonic())
                sock.sendall(PING)
            if select.select([sock], [], [], 0.002)[0]:
                count, now = sock.recv(65_536).count(b"\n"), time.monotonic()
                waits += [now - sent for sent in asked[len(waits) : len(waits) + count]]
        return waits + [time.monotonic() - sent for sent in asked[len(waits) :]]


def mob(name: str) -> Figures:
    with running(name) as server, select.epoll() as poller, contextlib.ExitStack() as stack:
        over = threading.Event()
        waits = stack.enter_context(ThreadPoolExecutor(1)).submit(resident, server.port, over)
        stack.callback(over.set)
        time.sleep(0.05)
        sockets, ended, answered, dropped, start = {}, 0, 0, overflows(), time.monotonic()
        while ended < SIZE and time.monotonic() < start + TIMEOUT_S:
            for _ in range(min(AT_ONCE, SIZE - len(sockets))):
                sock = stack.enter_context(socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK))
                sock.connect_ex((LOOPBACK, server.port))
                sockets[sock.fileno()] = sock
                poller.register(sock, select.EPOLLOUT)
            for number, event in poller.poll(0 if len(sockets) < SIZE else 0.002):
                with contextlib.suppress(OSError):
                    if event & select.EPOLLOUT:
                        sockets[number].send(PING)
                        poller.modify(number, select.EPOLLIN)
                        continue
                    answered += sockets[number].recv(64) == b"+PONG\r\n"
                ended += 1
                poller.unregister(number)
        over.set()
        return {
            "seconds": time.monotonic() - start,
            "unanswered": SIZE - answered,
            "overflows": overflows() - dropped,
            "resident's p99 ms": 1000 * statistics.quantiles(waits.result(), n=100, method="inclusive")[-1],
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
