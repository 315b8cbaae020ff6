"""Feeds by UDP and multicast, between hosts on a private LAN whose loss nftables makes."""

from collections.abc import Callable
from functools import partial

from bench.lan_load import SIZE, run
from bench.scenario import Figures, Scenario, Target, figure, ratio


def _crybaby(transport: str, rate: int, *flags: str) -> dict[str, Callable[[], Figures]]:
    return {
        f"seawall {transport}{label}": partial(run, transport, rate, 6, [(3, 0), (1, percent)], flags)
        for label, percent in (("", 0), (", crybaby", 50))
    }


SCENARIOS = [
    Scenario(
        "udp-intake",
        f"One Python receiver is sent 200,000 messages of {SIZE} B a second.",
        {
            "seawall": partial(run, "udp", 200_000, 4, [(1, 0)]),
            "seawall, 5% loss": partial(run, "udp", 100_000, 4, [(1, 5)]),
        },
        [
            Target("messages/s", figure("messages/s"), "at least", 100_000),
            Target("lost %", figure("lost %"), "at most", 0),
            Target("lost % at half that rate, with 5% loss", figure("lost %", "seawall, 5% loss"), "at most", 0),
        ],
    ),
    Scenario(
        "udp-crybaby",
        "Three receivers, and a fourth that loses half of its datagrams or none. The feed is over udp_rate, of 6 MB.",
        _crybaby("multicast", 60_000, "--udp-rate", "6MB") | _crybaby("udp", 60_000, "--udp-rate", "6MB"),
        [
            Target(
                f"the three's throughput by {transport}, over what it is with no crybaby",
                ratio("messages/s", f"seawall {transport}", f"seawall {transport}, crybaby"),
                "at least",
                0.95,
            )
            for transport in ("multicast", "udp")
        ],
    ),
    Scenario(
        "udp-wire",
        "10,000 messages a second go to one receiver, or to five on each of four hosts. TCP's bytes count too.",
        {
            "seawall, 1": partial(run, "multicast", 10_000, 4, [(1, 0)]),
            "seawall, 20": partial(run, "multicast", 10_000, 4, [(5, 0)] * 4),
            "seawall, 20 by tcp": partial(run, "tcp", 10_000, 4, [(5, 0)] * 4),
        },
        [
            Target(
                "bytes for 20 over those for 1",
                ratio("bytes sent/message", "seawall, 1", "seawall, 20"),
                "at most",
                1.2,
            ),
            Target("the same by TCP", ratio("bytes sent/message", "seawall, 1", "seawall, 20 by tcp")),
        ],
    ),
    Scenario(
        "udp-latency",
        "500 messages a second to one receiver, whose host loses a share of the packets that come.",
        {
            f"seawall {transport}, {percent}% loss": partial(run, transport, 500, 5, [(1, percent)])
            for percent in (0, 1, 5, 20)
            for transport in ("tcp", "udp", "multicast")
        },
        [
            Target(
                f"UDP's p99 over TCP's, at {percent}% loss",
                ratio("p99 ms", f"seawall tcp, {percent}% loss", f"seawall udp, {percent}% loss"),
            )
            for percent in (0, 1, 5, 20)
        ],
    ),
]
