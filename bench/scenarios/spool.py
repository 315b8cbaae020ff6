"""An unchanged redis-py subscriber stops reading, and later gets all that it missed."""

import time

import redis

from bench.payloads import number_of, numbered
from bench.resp import Connection, chunks
from bench.scenario import Figures, Scenario, Target, each, figure, ratio
from bench.servers import LOOPBACK, running

COUNT, SIZE = 300_000, 1000
TIMEOUT_S = 5


def spool(name: str) -> Figures:
    with running(name) as server, redis.Redis(LOOPBACK, server.port) as client, client.pubsub() as subscriber:
        subscriber.subscribe("t")
        subscriber.get_message(timeout=TIMEOUT_S)
        start = time.monotonic()
        with Connection(server.port) as publisher:
            publisher.pipeline(chunks(("PUBLISH", "t", numbered(n, SIZE)) for n in range(COUNT)))
        published = time.monotonic()
        taken = misordered = 0
        while taken < COUNT and (message := subscriber.get_message(timeout=TIMEOUT_S)):
            if message["type"] == "message":
                misordered += number_of(message["data"]) != taken
                taken += 1
        return {
            "publish s": published - start,
            "read s": time.monotonic() - published,
            "peak MB": server.peak_mb(),
            "missing": COUNT - taken,
            "misordered": misordered,
        }


SCENARIO = Scenario(
    "spool",
    "A redis-py subscriber reads nothing while 300 MB is published, and then reads it all. "
    "Valkey's buffer limit is lifted, or it would cut the subscriber off.",
    each(["seawall", "valkey-no-limit"], spool),
    [Target("peak MB", figure("peak MB"), "under", 150), Target("peak MB over Valkey's", ratio("peak MB"))],
)
