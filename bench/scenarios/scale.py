"""Many keys, beside Valkey; and three times as many keys or topics, which must cost about three times as much."""

import functools
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

from bench.payloads import numbered
from bench.resp import Chunk, Connection, chunks
from bench.scenario import Figures, Scenario, Target, each, ratio
from bench.servers import running

IN_PROPORTION = 4.5
"""The most that three times the size may cost. It allows for processor caches, and for noise."""

SIZE = 100
_PAGE = 1000


def keys(name: str, count: int) -> Figures:
    sets = list(chunks(("SET", f"big:{n}", numbered(n, SIZE)) for n in range(count)))
    with tempfile.TemporaryDirectory(prefix="seawall-bench-") as data:
        with running(name, data) as server, Connection(server.port) as connection:
            empty = server.peak_mb()
            figures = {"write s": _seconds(connection, sets), "peak MB": server.peak_mb()}
            figures["added MB"] = figures["peak MB"] - empty
        start = time.monotonic()
        with running(name, data) as server, Connection(server.port) as connection:
            missing = abs(count - connection.count_keys())
            figures |= {"restart s": time.monotonic() - start, "restart peak MB": server.peak_mb()}
            pages = (("MGET", *(f"big:{n}" for n in range(at, at + _PAGE))) for at in range(0, count, _PAGE))
            values = (value for page in connection.pipeline(chunks(pages, 1)) for value in page)
            wrong = sum(value != numbered(n, SIZE) for n, value in enumerate(values))
            return figures | {"missing": missing, "wrong": wrong}


def topics(name: str, count: int) -> Figures:
    names = [b"topic-%d" % n for n in range(count)]
    unheard = list(chunks(("PUBLISH", topic, numbered(n, SIZE)) for n, topic in enumerate(names)))
    subscribes = list(chunks(("SUBSCRIBE", topic) for topic in names))
    expected = [[b"message", topic, numbered(count + n, SIZE)] for n, topic in enumerate(names)]
    heard = list(chunks(("PUBLISH", topic, value) for _, topic, value in expected))
    with tempfile.TemporaryDirectory(prefix="seawall-bench-") as data:
        with running(name, data) as server, Connection(server.port) as publisher, Connection(server.port) as subscriber:
            empty = server.peak_mb()
            figures = {"publish s": _seconds(publisher, unheard), "published MB": server.peak_mb() - empty}
            figures["subscribe s"] = _seconds(subscriber, subscribes)
            start = time.monotonic()
            with ThreadPoolExecutor(1) as pool:
                publishing = pool.submit(publisher.pipeline, heard)
                misordered = sum(subscriber.read() != message for message in expected)
            figures |= {"deliver s": time.monotonic() - start, "added MB": server.peak_mb() - empty}
            missing = publishing.result().count(0)
        start = time.monotonic()
        with running(name, data) as server, Connection(server.port) as connection:
            connection.count_keys()
            return figures | {"restart s": time.monotonic() - start, "missing": missing, "misordered": misordered}


def _seconds(connection: Connection, commands: Iterable[Chunk]) -> float:
    start = time.monotonic()
    connection.pipeline(commands)
    return time.monotonic() - start


def _scenario(run: Callable[[str, int], Figures], count: int, load: str, costs: list[str]) -> Scenario:
    return Scenario(
        f"scale-{run.__name__}",
        f"{load} Then `kill -9` and a restart. Memory is what the peak adds to an empty server's.",
        {
            "seawall": functools.partial(run, "seawall", count),
            "seawall, three times": functools.partial(run, "seawall", 3 * count),
        },
        [Target(f"{c}, tripled", ratio(c, "seawall", "seawall, three times"), "at most", IN_PROPORTION) for c in costs],
    )


SCENARIOS = [
    Scenario(
        "keys",
        "A million pipelined SETs of 100 B. Then `kill -9`, a restart until it answers, and a check of every value.",
        each(["seawall", "valkey-aof"], keys, count=1_000_000),
        [
            Target("time to write, over Valkey's", ratio("write s"), "at most", 1.5),
            Target("peak MB over Valkey's", ratio("peak MB"), "at most", 1.7),
            Target("time to restart, over Valkey's", ratio("restart s"), "at most", 1.5),
        ],
    ),
    _scenario(keys, 1_000_000, "A million pipelined SETs of 100 B.", ["write s", "added MB", "restart s"]),
    _scenario(
        topics,
        100_000,
        "100,000 topics each get a message; one connection subscribes to them all; each gets another.",
        ["publish s", "published MB", "subscribe s", "deliver s", "added MB", "restart s"],
    ),
]
