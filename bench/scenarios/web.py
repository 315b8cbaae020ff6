"""Browsers as receivers: WebSockets and SSE streams on a node's HTTP port."""

import contextlib
import json
import socket
import sys
import time
from collections.abc import Iterator

from bench import generator
from bench.resp import Connection
from bench.scenario import Figures, Scenario, Target, each, figure, ratio
from bench.servers import LOOPBACK, Server, free_port, running, started

AT_ONCE, TIMEOUT_S, IDLE_SECONDS = 50, 10, 1
UPGRADE = (
    f"GET /subscribe/{generator.TOPIC} HTTP/1.1\r\nHost: {LOOPBACK}\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
    "Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
).encode()
PING = b"\x89\x00"
PONG = b"\x8a\x80\0\0\0\0"
STYLES = {"seawall-websocket": "WebSocket", "seawall-sse": "SSE"}


@contextlib.contextmanager
def node() -> Iterator[tuple[Server, Server]]:
    """One node, by its RESP port and by its HTTP port."""
    http_port = free_port()
    with running("seawall", flags=["--http-port", str(http_port)]) as server:
        with Connection(server.port) as connection:
            connection.call("PING")  # once it answers, every port is open
        yield server, Server(http_port, server.pid)


@contextlib.contextmanager
def fastapi() -> Iterator[tuple[Server, Server]]:
    with running("valkey") as valkey:
        port = free_port()
        with started([sys.executable, "-m", "bench.broadcast", str(port), str(valkey.port)], port) as app:
            yield valkey, app


def fanout(name: str, readers: int, seconds: int = 3) -> Figures:
    maker, protocol = name.split("-")
    # The loop batches nothing, so a longer queue makes it no faster, and it could not finish one in the time allowed.
    serving, window = (node, 2000) if maker == "seawall" else (fastapi, 20)
    with serving() as (broker, web):
        server = broker if protocol == "resp" else web
        options = {"readers": readers, "seconds": seconds, "window": window, "json": 1, "publisher_port": broker.port}
        found = generator.run(server, protocol, **options) | {"peak MB": server.peak_mb()}
    return {shown: found[shown] for shown in ("deliveries/s", "server busy", "peak MB", "missing", "misordered")}


def idle(name: str, count: int) -> Figures:
    with node() as (server, web), contextlib.ExitStack() as stack:
        empty, sockets = server.peak_mb(), []
        for opened in range(0, count, AT_ONCE):
            batch = [stack.enter_context(_ask(web.port)) for _ in range(min(AT_ONCE, count - opened))]
            sockets += filter(_is_accepted, batch)
        time.sleep(IDLE_SECONDS)
        with Connection(server.port) as publisher:
            publisher.call("PUBLISH", generator.TOPIC, json.dumps("awake"))
        deadline = time.monotonic() + TIMEOUT_S
        values = [_next_value(sock, deadline) for sock in sockets]
        peak = server.peak_mb()
    return {
        "peak MB": peak,
        "KB each": 1024 * (peak - empty) / count,
        "unanswered": count - len(sockets),
        "missing": values.count(None),
        "wrong": sum(value not in (None, "awake") for value in values),
    }


def _ask(port: int) -> socket.socket:
    sock = socket.create_connection((LOOPBACK, port), TIMEOUT_S)
    sock.sendall(UPGRADE)
    return sock


def _is_accepted(sock: socket.socket) -> bool:
    head = b""
    while b"\r\n\r\n" not in head and (data := sock.recv(4096)):
        head += data
    return head.startswith(b"HTTP/1.1 101")


def _next_value(sock: socket.socket, deadline: float) -> object:
    """Of an event that is small enough for a frame's shortest header, or None if none comes."""
    sock.settimeout(max(deadline - time.monotonic(), 0))
    with contextlib.suppress(OSError, ValueError, IndexError), sock.makefile("rb") as stream:
        while (header := stream.read(2)) == PING:
            sock.sendall(PONG)
        return json.loads(stream.read(header[1])).get("value") if header else None
    return None


SCENARIOS = [
    Scenario(
        "fanout-web",
        "1,000 receivers and JSON messages of 100 B, from a pipelined Redis publisher: up to 2,000 messages ahead of "
        "a node, and 20 ahead of a FastAPI loop over Valkey's pub/sub, which is enough to keep it busy.",
        each(["seawall-resp", *STYLES, "fastapi-websocket"], fanout, readers=1000),
        [
            Target(f"{style} deliveries/s over {whose}", ratio("deliveries/s", other, of=name), "at least", least)
            for name, style in STYLES.items()
            for other, whose, least in [("seawall-resp", "RESP's", 0.5), ("fastapi-websocket", "FastAPI's", 20)]
        ],
    ),
    Scenario(
        "idle-web",
        "16,000 WebSockets subscribe to one topic and are left idle. Then each must get one message.",
        each(["seawall"], idle, count=16_000),
        [Target("the node's peak MB", figure("peak MB"), "at most", 300)],
    ),
]
