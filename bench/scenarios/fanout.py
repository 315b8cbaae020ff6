"""One publisher and many receivers, beside Valkey and NATS."""

from bench import generator
from bench.scenario import Figures, Scenario, Target, each, figure, ratio
from bench.servers import running

BROKERS = ["seawall", "valkey", "nats"]


def pubsub(name: str, native: bool = False, **options: int) -> Figures:
    protocol = "nats" if name == "nats" else "native" if native and name == "seawall" else "resp"
    with running(name) as server:
        found = generator.run(server, protocol, **options) | {"peak MB": server.peak_mb()}
    shown = ["deliveries/s", "p99 ms", "peak MB", "missing", "misordered"]
    if "stalled" in options:
        shown = ["sent", *shown[1:], "missing for stalled"]
    return {name: found[name] for name in shown}


def _deliveries(least: float) -> list[Target]:
    return [Target("deliveries/s over the best peer's", ratio("deliveries/s"), "at least", least)]


SCENARIOS = [
    Scenario(
        "fanout",
        "1,000 Redis subscribers and messages of 100 B. The publisher is pipelined: up to 2,000 messages ahead.",
        each(BROKERS, pubsub, readers=1000),
        _deliveries(5),
    ),
    Scenario(
        "fanout-20",
        "1,000 Redis subscribers and messages of 100 B. The publisher is up to 20 messages ahead.",
        each(BROKERS, pubsub, readers=1000, window=20),
        _deliveries(1.2),
    ),
    Scenario(
        "fanout-1",
        "1,000 Redis subscribers and messages of 100 B, one at a time: nothing can be batched.",
        each(BROKERS, pubsub, readers=1000, window=1),
        _deliveries(0.7),
    ),
    Scenario(
        "native-fanout",
        "As `fanout`, but Seawall's 1,000 receivers speak the native protocol, and grant credit.",
        each(["seawall", "valkey"], pubsub, native=True, readers=1000),
        [Target("deliveries/s over Valkey's", ratio("deliveries/s"))],
    ),
    Scenario(
        "one-to-one",
        "One Redis subscriber and messages of 100 B. The publisher is up to 2,000 messages ahead.",
        each(["seawall", "valkey"], pubsub, readers=1),
        _deliveries(0.5),
    ),
    Scenario(
        "stalled",
        "10 Redis subscribers read and 100 stall, at 10,000 messages of 1 KB a second for 6 s. Then the stalled read.",
        each([*BROKERS, "valkey-1mb-limit"], pubsub, readers=10, stalled=100, rate=10_000, seconds=6, size=1000),
        [
            Target("messages sent, of 60,000", figure("sent"), "at least", 59_000),
            Target("the readers' p99, ms", figure("p99 ms"), "at most", 100),
            Target("peak MB", figure("peak MB"), "at most", 150),
            Target("peak MB over Valkey's", ratio("peak MB", "valkey")),
        ],
    ),
]
