"""Browsers as receivers: WebSockets and SSE streams on a node's HTTP port."""

import contextlib
import json
import socket
import sys
import tempfile
import time
from collections.abc import Iterator

from bench import generator
from bench.resp import Connection
from bench.scenario import Figures, Scenario, Target, each, figure, ratio
from bench.servers import LOOPBACK, Server, free_port, running, started

AT_ONCE, TIMEOUT_S, IDLE_SECONDS = 50, 10, 1
SOCKETS = 10_000
"""In the scenarios with many topics. A node's WebSocket carries one feed, so on both servers each has one topic."""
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


@contextlib.contextmanager
def nats() -> Iterator[tuple[Server, Server]]:
    """One server, by its own port and by its WebSocket port, which it opens first."""
    port = free_port()
    with tempfile.NamedTemporaryFile("w", prefix="seawall-bench-") as settings:
        print(f'websocket {{ listen: "{LOOPBACK}:{port}", no_tls: true }}', file=settings, flush=True)
        with running("nats", flags=["--config", settings.name]) as server:
            yield server, Server(port, server.pid)


def fanout(name: str, **shape: int) -> Figures:
    maker, _, style = name.partition("-")
    protocol = "nats-websocket" if maker == "nats" else style or "websocket"
    # The loop batches nothing, so a longer queue makes it no faster, and it could not finish one in the time allowed.
    window = 20 if maker == "fastapi" else 2000
    with {"seawall": node, "nats": nats, "fastapi": fastapi}[maker]() as (broker, web):
        server = broker if protocol == "resp" else web
        found = generator.run(server, protocol, window=window, json=1, publisher_port=broker.port, **shape)
        found["peak MB"] = server.peak_mb()
    shown = ["deliveries/s", "p99 ms", "server busy", "peak MB", "missing", "misordered"]
    return {name: found[name] for name in shown}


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


def _rooms(name: str, size: int, least: float) -> Scenario:
    rooms = SOCKETS // size
    return Scenario(
        name,
        f"{rooms:,} topics have {size} WebSockets each. JSON messages of 100 B go to each topic in turn, from a "
        "publisher on the server's own protocol that is up to 2,000 ahead.",
        each(["seawall", "nats"], fanout, readers=SOCKETS, topics=rooms, groups=rooms),
        [
            Target("deliveries/s over NATS's", ratio("deliveries/s"), "at least", least),
            Target("peak MB over NATS's", ratio("peak MB")),
        ],
    )


SCENARIOS = [
    _rooms("web-topics", 2, 1.1),
    _rooms("web-rooms-8", 8, 1.1),
    _rooms("web-rooms-50", 50, 1.1),
    Scenario(
        "web-one-to-one",
        "One WebSocket and JSON messages of 100 B. The publisher is up to 2,000 messages ahead.",
        each(["seawall", "nats"], fanout, readers=1),
        [Target("deliveries/s over NATS's", ratio("deliveries/s"), "at least", 0.6)],
    ),
    Scenario(
        "fanout-web",
        "1,000 receivers and JSON messages of 100 B, from a pipelined Redis publisher: up to 2,000 messages ahead of "
        "a node or NATS, and 20 ahead of a FastAPI loop over Valkey's pub/sub, which is enough to keep it busy.",
        each(["seawall-resp", *STYLES, "nats-websocket", "fastapi-websocket"], fanout, readers=1000),
        [
            Target(f"{style} deliveries/s over {whose}", ratio("deliveries/s", other, of=name), "at least", least)
            for name, style in STYLES.items()
            for other, whose, least in [
                ("seawall-resp", "RESP's", 0.5),
                ("nats-websocket", "NATS's", 2),
                ("fastapi-websocket", "FastAPI's", 20),
            ]
        ],
    ),
    Scenario(
        "idle-web",
        "16,000 WebSockets subscribe to one topic and are left idle. Then each must get one message.",
        each(["seawall"], idle, count=16_000),
        [Target("the node's peak MB", figure("peak MB"), "at most", 300)],
    ),
]
