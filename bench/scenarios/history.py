"""One quiet topic's history, read from among many busy topics' messages."""

import contextlib
import json
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import BinaryIO

import uvloop

import seawall
from bench.payloads import number_of, numbered
from bench.resp import Connection, chunks
from bench.scenario import Figures, Scenario, Target, figure, ratio
from bench.servers import LOOPBACK, Server, running

BUSY_TOPICS, BUSY_MESSAGES, QUIET_MESSAGES, SIZE = 100_000, 500_000, 500, 100
QUIET = "t.quiet"
TIMEOUT_S = 30

Round = list[tuple[str, bytes]]
"""Topics and values: one message to the quiet topic, and the others' until its next."""


def _rounds(busy_messages: int) -> Iterator[Round]:
    between = busy_messages // QUIET_MESSAGES
    for number in range(QUIET_MESSAGES):
        value = numbered(number, SIZE)
        yield [(QUIET, value), *((f"t.{(number * between + n) % BUSY_TOPICS}", value) for n in range(between))]


def _before_and_after_a_restart(
    name: str, write: Callable[[Server], None], read: Callable[[Server], tuple[float, list[bytes]]]
) -> Figures:
    with tempfile.TemporaryDirectory(prefix="seawall-bench-") as data:
        with running(name, data) as server:
            write(server)
            warm_s, warm = read(server)
        with running(name, data) as server:
            cold_s, cold = read(server)
    wrong = sum(number_of(value) != number for values in (warm, cold) for number, value in enumerate(values))
    return {"read ms": 1000 * warm_s, "after a restart": 1000 * cold_s, "wrong": wrong}


def node(busy_messages: int) -> Figures:
    def write(server: Server) -> None:
        with Connection(server.port) as connection:
            connection.pipeline(chunks(("PUBLISH", *message) for each in _rounds(busy_messages) for message in each))

    async def read(server: Server) -> tuple[float, list[bytes]]:
        async with seawall.connect(server.url, timeout=TIMEOUT_S) as fabric:
            start = time.monotonic()
            async with fabric.topic(QUIET, type=bytes).subscribe(since="0-0") as feed:
                await feed.next(TIMEOUT_S)  # the Loss with which a topic's whole history opens
                values = [(await feed.next(TIMEOUT_S)).value for _ in range(QUIET_MESSAGES)]
                return time.monotonic() - start, values

    return _before_and_after_a_restart("seawall", write, lambda server: uvloop.run(read(server)))


@contextlib.contextmanager
def _nats(server: Server) -> Iterator[tuple[socket.socket, BinaryIO]]:
    """A connection that is subscribed to `reply`, and to an inbox that no earlier server's consumer sends to."""
    with socket.create_connection((LOOPBACK, server.port), TIMEOUT_S) as sock, sock.makefile("rb") as stream:
        sock.sendall(b'CONNECT {"verbose":false}\r\nSUB reply 1\r\nSUB inbox%d 2\r\n' % server.pid)
        yield sock, stream


def _publication(subject: str, value: bytes, reply_to: str = "") -> bytes:
    return f"PUB {subject} {reply_to} {len(value)}\r\n".encode() + value + b"\r\n"


def _request(action: str, **body: object) -> bytes:
    return _publication(f"$JS.API.{action}", json.dumps(body).encode(), "reply")


def _next_message(stream: BinaryIO, subject: str) -> bytes:
    while line := stream.readline():
        if line.startswith(b"MSG "):
            value = stream.read(int(line.split()[-1]) + 2)[:-2]
            if line.split()[1] == subject.encode():
                return value
    raise ConnectionError("the server closed the connection")


def jetstream() -> Figures:
    def write(server: Server) -> None:
        with _nats(server) as (sock, stream):
            sock.sendall(_request("STREAM.CREATE.S", name="S", subjects=["t.*"], storage="file"))
            _next_message(stream, "reply")
            for *others, last in _rounds(BUSY_MESSAGES):
                sock.sendall(b"".join([*(_publication(*message) for message in others), _publication(*last, "reply")]))
                _next_message(stream, "reply")

    def read(server: Server) -> tuple[float, list[bytes]]:
        consumer = {"deliver_subject": f"inbox{server.pid}", "filter_subject": QUIET, "ack_policy": "none"}
        with _nats(server) as (sock, stream):
            start = time.monotonic()
            sock.sendall(_request("CONSUMER.CREATE.S", stream_name="S", config=consumer))
            values = [_next_message(stream, QUIET) for _ in range(QUIET_MESSAGES)]
            return time.monotonic() - start, values

    return _before_and_after_a_restart("jetstream", write, read)


SCENARIO = Scenario(
    "quiet-history",
    f"A topic gets {QUIET_MESSAGES} messages of 100 B, evenly among {BUSY_MESSAGES:,} that go to {BUSY_TOPICS:,} "
    "others. A new receiver reads them all, and another does after `kill -9` and a restart.",
    {"seawall": lambda: node(BUSY_MESSAGES), "seawall, with no others": lambda: node(0), "jetstream": jetstream},
    [
        Target("ms to read it", figure("read ms"), "under", 100),
        Target("ms after a restart", figure("after a restart"), "under", 100),
        Target("time over that with no other topic", ratio("read ms", "seawall, with no others")),
        Target("time over JetStream's", ratio("read ms")),
    ],
)
