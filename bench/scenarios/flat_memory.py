"""With the cyclic collector off, a node's memory stays flat however much passes through it.

Each workload is an endless generator that yields how many bytes of values it has just sent or received.
"""

import contextlib
import itertools
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

import hiredis
from websockets.sync.client import connect as open_websocket

import seawall
import seawall.sync
from bench.resp import Connection
from bench.scenario import Figures, Results, Scenario, Target
from bench.servers import LOOPBACK, Server, free_port, running, started

TOTAL_BYTES = 2 * 2**30
VALUE = b'"%b"' % (b"x" * 100_000)  # JSON, which HTTP needs
SIZE = len(VALUE)
TIMEOUT_S = 30

_WITHOUT_COLLECTOR = "import gc; gc.disable(); gc.enable = lambda: None; from seawall.cli import main; main()"

Workload = Callable[[Server, int], Iterator[int]]
"""It is given the node, and the node's HTTP port."""


def redis_commands(node: Server, http_port: int) -> Iterator[int]:
    with Connection(node.port) as client, Connection(node.port) as by_name, Connection(node.port) as by_pattern:
        by_name.call("SUBSCRIBE", "t")
        by_pattern.call("PSUBSCRIBE", "t*")
        while True:
            client.call("SET", "m:k", VALUE)
            client.call("PUBLISH", "t", VALUE)
            assert client.call("GET", "m:k") == by_name.read()[-1] == by_pattern.read()[-1] == VALUE
            yield 3 * SIZE


def native_calls(node: Server, http_port: int) -> Iterator[int]:
    with seawall.sync.connect(node.url) as fabric:
        values, topic = fabric.map("m", type=bytes), fabric.topic("t", type=bytes)
        with topic.subscribe() as feed, values.watch() as watch:
            while True:
                values.set("k", VALUE)
                topic.publish(VALUE)
                while not isinstance(watch.next(TIMEOUT_S), seawall.Put):
                    pass
                assert values.get("k") == feed.next(TIMEOUT_S).value == VALUE
                yield 3 * SIZE


def _request(connection: HTTPConnection, method: str, path: str, body: bytes | None = None) -> bytes:
    connection.request(method, path, body)
    with connection.getresponse() as response:
        assert response.status < 300, response.read()
        return response.read()


def _http(port: int) -> contextlib.closing[HTTPConnection]:
    return contextlib.closing(HTTPConnection(LOOPBACK, port, timeout=TIMEOUT_S))


def http_and_sse(node: Server, http_port: int) -> Iterator[int]:
    with _http(http_port) as client, _http(http_port) as listener:
        listener.request("GET", "/subscribe/t")
        stream = listener.getresponse()
        while True:
            _request(client, "PUT", "/maps/m/k", VALUE)
            _request(client, "POST", "/topics/t", VALUE)
            assert _request(client, "GET", "/maps/m/k") == VALUE
            while VALUE not in (line := stream.readline()):
                assert line, "the stream ended"
            yield 3 * SIZE


def websockets(node: Server, http_port: int) -> Iterator[int]:
    """A new socket every 20 messages."""
    with _http(http_port) as client:
        while True:
            with open_websocket(f"ws://{LOOPBACK}:{http_port}/subscribe/t", proxy=None) as socket:
                for _ in range(20):
                    _request(client, "POST", "/topics/t", VALUE)
                    while len(socket.recv(TIMEOUT_S)) < SIZE:
                        pass
                    yield SIZE


def datagrams(node: Server, http_port: int) -> Iterator[int]:
    """A new subscription every 200 messages."""
    with seawall.sync.connect(node.url) as fabric:
        topic = fabric.topic("t", type=bytes)
        while True:
            with topic.subscribe(transport="udp") as feed:
                for _ in range(200):
                    topic.publish(VALUE)
                    feed.next(TIMEOUT_S)
                    yield SIZE


def _refused(client: Connection, *command: bytes | str) -> bool:
    try:
        client.call(*command)
    except hiredis.ReplyError:
        return True
    return False


def errors_and_visits(node: Server, http_port: int) -> Iterator[int]:
    """Each connection runs a transaction, makes two mistakes, subscribes, and leaves in mid-command."""
    while True:
        with Connection(node.port) as client:
            for command in (["MULTI"], ["SET", "m:k", VALUE], ["GET", "m:k"], ["INCR", "m:k"]):
                client.call(*command)
            assert client.call("EXEC")[1] == VALUE
            assert _refused(client, "SET", "m:k", VALUE, "EX", "soon") and _refused(client, "SET", VALUE, "long key")
            client.call("SUBSCRIBE", "t")
            client.socket.sendall(hiredis.pack_command(("PING", VALUE))[:-100])
        yield 5 * SIZE


def held_writes(node: Server, http_port: int) -> Iterator[int]:
    """A `block` receiver reads nothing, so publishes wait, and then run out of time."""
    with (
        seawall.sync.connect(node.url) as fabric,
        fabric.topic("t", type=bytes).subscribe(on_slow="block", max_lag=1),
        Connection(node.port) as client,
    ):
        client.call("HELLO", 3)
        client.call("SW.HELLO", 1, "held-writes", 0, 60_000)
        ids = itertools.count(1)
        while True:
            for id in itertools.islice(ids, 50):
                client.send("SW.PUBLISH", id, 20, "t", "", VALUE)
            for _ in range(50):
                while not isinstance(client.read()[0], int):  # a heartbeat
                    pass
            yield 50 * SIZE


def full_memory(node: Server, http_port: int) -> Iterator[int]:
    """New keys fill the engine within the first 150 MB, and the rest are refused."""
    with Connection(node.port) as client:
        for number in itertools.count():
            assert _refused(client, "SET", f"m:{number}", VALUE) or number < 1500
            yield SIZE


WORKLOADS: dict[str, Workload] = {
    "Redis": redis_commands,
    "native": native_calls,
    "HTTP and SSE": http_and_sse,
    "WebSocket": websockets,
    "UDP": datagrams,
    "errors and visits": errors_and_visits,
    "held writes": held_writes,
    "full": full_memory,
}


@contextlib.contextmanager
def _node(engine: str, http_port: int) -> Iterator[Server]:
    port = free_port()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="seawall-bench-")))
        (folder / "seawall.toml").write_text("[[rules]]\nallow_block = true")
        flags = ["--port", port, "--http-port", http_port, "--udp-port", port, "--udp-rate", "1GiB"]
        flags += ["--log-bytes", "32MiB", "--config", folder / "seawall.toml"]
        if engine == "Valkey":
            valkey = stack.enter_context(running("valkey-aof", flags=["--maxmemory", "128mb"]))
            flags += ["--engine", f"valkey://{LOOPBACK}:{valkey.port}", "--copies", 1]
        else:
            flags += ["--data", folder / "data", "--max-memory", "128MiB"]
        yield stack.enter_context(started([sys.executable, "-c", _WITHOUT_COLLECTOR, "serve", *map(str, flags)], port))


def growth(engine: str, workload: Workload, total_bytes: int = TOTAL_BYTES) -> Figures:
    """The first quarter fills the node's bounded caches. What its peak gains after that is growth."""
    http_port = free_port()
    with _node(engine, http_port) as node, contextlib.closing(workload(node, http_port)) as steps:
        moved = itertools.accumulate(steps)
        next(size for size in moved if size >= total_bytes // 4)
        warm_mb = node.peak_mb()
        next(size for size in moved if size >= total_bytes)
        return {"peak MB": node.peak_mb(), "growth MB": node.peak_mb() - warm_mb}


def _worst(name: str, results: Results) -> float:
    return max(figures[name] for figures in results.values())


SCENARIO = Scenario(
    "flat-memory",
    "With the node's cyclic collector off, 2 GB of 100 KB values pass through it, for each engine and workload. "
    "Growth is what its peak memory gains over the last 1.5 GB.",
    {
        f"seawall, {engine}, {name}": partial(growth, engine, workload)
        for engine in ("embedded", "Valkey")
        for name, workload in WORKLOADS.items()
    },
    [
        Target("the worst growth, MB", partial(_worst, "growth MB"), "under", 20),
        Target("the worst peak, MB", partial(_worst, "peak MB")),
    ],
)
