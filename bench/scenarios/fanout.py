"""One publisher and many receivers, beside Valkey and NATS."""

from bench import generator
from bench.scenario import Figures, Scenario, Target, each, figure, ratio
from bench.servers import PLAIN_WRITES, running

BROKERS = ["seawall", "valkey", "nats"]
WITH_PLAIN_WRITES = [*BROKERS, PLAIN_WRITES]
IN_TURN = "Messages of 100 B go to each topic in turn, and the publisher is up to 2,000 ahead."


def pubsub(name: str, native: bool = False, **options: int) -> Figures:
    protocol = name if name in ("nats", "jetstream") else "native" if native and name == "seawall" else "resp"
    with running(name, tls="tls" in options) as server:
        found = generator.run(server, protocol, **options) | {"peak MB": server.peak_mb()}
    shown = ["deliveries/s", "p50 ms", "p99 ms", "server busy", "peak MB", "missing", "misordered"]
    if "topics" in options:
        shown.insert(1, "subscribe s")
    if "stalled" in options:
        shown = ["sent", *shown[1:], "missing for stalled"]
    return {name: found[name] for name in shown}


OF_PLAIN_WRITES = Target("deliveries/s as a share of plain writes'", ratio("deliveries/s", PLAIN_WRITES))


def _deliveries(least: float = 0) -> Target:
    return Target("deliveries/s over the best peer's", ratio("deliveries/s"), "at least" if least else None, least)


def _deliveries_over(peer: str, least: float = 0) -> Target:
    read = ratio("deliveries/s", peer.lower())
    return Target(f"deliveries/s over {peer}'s", read, "at least" if least else None, least)


def _rooms(name: str, size: int) -> Scenario:
    rooms = 20_000 // size
    return Scenario(
        name,
        f"{rooms:,} topics have {size} Redis subscribers each, on 1,000 connections. {IN_TURN}",
        each(BROKERS, pubsub, readers=1000, topics=rooms, groups=1000 // size),
        [_deliveries(1.1)],
    )


SCENARIOS = [
    _rooms("topics", 2),
    Scenario(
        "topics-100k",
        f"100,000 topics have one Redis subscriber each, on 100 connections. {IN_TURN}",
        each(BROKERS, pubsub, readers=100, topics=100_000, groups=100),
        [
            _deliveries(1.1),
            Target("time to subscribe, over the slower peer's", ratio("subscribe s"), "at most", 1.5),
            Target("peak MB over NATS's", ratio("peak MB", "nats"), "under", 1),
        ],
    ),
    _rooms("rooms-8", 8),
    _rooms("rooms-50", 50),
    Scenario(
        "fanout",
        "1,000 Redis subscribers and messages of 100 B. The publisher is pipelined: up to 2,000 messages ahead.",
        each(WITH_PLAIN_WRITES, pubsub, readers=1000),
        [_deliveries(7), OF_PLAIN_WRITES],
    ),
    Scenario(
        "fanout-20",
        "1,000 Redis subscribers and messages of 100 B. The publisher is up to 20 messages ahead.",
        each(WITH_PLAIN_WRITES, pubsub, readers=1000, window=20),
        [_deliveries(1.25), OF_PLAIN_WRITES],
    ),
    Scenario(
        "fanout-1",
        "1,000 Redis subscribers and messages of 100 B, one at a time: nothing can be batched.",
        each(WITH_PLAIN_WRITES, pubsub, readers=1000, window=1),
        [_deliveries(0.75), OF_PLAIN_WRITES],
    ),
    Scenario(
        "shape-trickle",
        "1,000 Redis subscribers get 50 messages of 100 B a second.",
        each(WITH_PLAIN_WRITES, pubsub, readers=1000, rate=50),
        [Target(f"{name} over Valkey's", ratio(name, "valkey")) for name in ("p99 ms", "server busy")],
    ),
    Scenario(
        "shape-large",
        "100 Redis subscribers and messages of 64 KB. The publisher is up to 20 messages ahead.",
        each(WITH_PLAIN_WRITES, pubsub, readers=100, size=65_536, window=20),
        [_deliveries(), OF_PLAIN_WRITES],
    ),
    Scenario(
        "shape-tls",
        "As `fanout`, with every connection under TLS.",
        each(BROKERS, pubsub, readers=1000, tls=1),
        [_deliveries(), Target("peak MB over Valkey's", ratio("peak MB", "valkey"))],
    ),
    Scenario(
        "shape-tls-1",
        "As `fanout-1`, with every connection under TLS.",
        each(BROKERS, pubsub, readers=1000, window=1, tls=1),
        [_deliveries_over("Valkey", 0.8), _deliveries_over("NATS")],
    ),
    *(
        Scenario(
            f"shape-durable-{readers}",
            f"Both servers store each message of 100 B in a file, acknowledge it, and send it to {readers:,}.",
            each(["seawall", "jetstream"], pubsub, readers=readers),
            [_deliveries()],
        )
        for readers in (1, 100)
    ),
    Scenario(
        "native-fanout",
        "As `fanout`, but Seawall's 1,000 receivers speak the native protocol, and grant credit.",
        each(BROKERS, pubsub, native=True, readers=1000),
        [_deliveries()],
    ),
    Scenario(
        "one-to-one",
        "One Redis subscriber and messages of 100 B. The publisher is up to 2,000 messages ahead.",
        each(BROKERS, pubsub, readers=1),
        [_deliveries_over("NATS", 0.6), _deliveries_over("Valkey")],
    ),
    Scenario(
        "stalled",
        "10 Redis subscribers read and 100 stall, at 10,000 messages of 1 KB a second for 6 s. Then the stalled read.",
        each([*BROKERS, "valkey-1mb-limit"], pubsub, readers=10, stalled=100, rate=10_000, seconds=6, size=1000),
        [
            Target("messages sent, of 60,000", figure("sent"), "at least", 59_000),
            Target("the readers' p99, ms", figure("p99 ms"), "at most", 20),
            Target("peak MB", figure("peak MB"), "at most", 100),
            Target("peak MB over Valkey's", ratio("peak MB", "valkey")),
        ],
    ),
]
