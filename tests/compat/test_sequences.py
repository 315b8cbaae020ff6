"""Random command sequences get the same replies from a node as from Valkey.

COMPAT_SEEDS=2000 tries the first 2,000 seeds, and COMPAT_SEEDS=17:18 only seed 17.
"""

import os

import pytest

from tests.compat.comparing import Command, Comparison
from tests.compat.sequences import KEYS, Sequence
from tests.support import quick

SEEDS = range(*map(int, os.environ.get("COMPAT_SEEDS", "4" if quick.enabled else "40").split(":")))

pytestmark = [
    pytest.mark.timeout(120 + len(SEEDS)),
    pytest.mark.parametrize("protocol", [2, 3], ids=["resp2", "resp3"]),
]


def title(seed):
    return f"To repeat this sequence, set COMPAT_SEEDS={seed}:{seed + 1}"


def play(comparison, sequence, connections, pipeline):
    size = sum(len(command.wire) for command in pipeline)
    comparison.run(
        sequence.rng.randrange(connections), pipeline, cut=sequence.rng.choice([0, sequence.rng.randrange(size)])
    )


def test_commands_on_keys(node, reference, protocol):
    for seed in SEEDS:
        sequence = Sequence(f"keys {protocol} {seed}", reference.current)
        with Comparison(node, reference, title(seed), [protocol] * 2) as comparison:
            for _ in range(40):
                play(comparison, sequence, 2, sequence.keys_pipeline())
            for database in (0, 1, 15):
                comparison.run(0, [Command.of("SELECT", database), Command.of("KEYS", "*"), Command.of("MGET", *KEYS)])
                comparison.run(0, [Command.of("PTTL", key) for key in KEYS])
                comparison.compare_scans(0, sequence.scan_options())


def test_publishing_and_subscribing(node, reference, protocol):
    protocols = [protocol, protocol, protocol, 3]
    for seed in SEEDS:
        sequence = Sequence(f"pubsub {protocol} {seed}", reference.current)
        with Comparison(node, reference, title(seed), protocols) as comparison:
            for _ in range(30):
                play(comparison, sequence, len(protocols), sequence.pubsub_pipeline())
                comparison.compare_pushes()
            # A server notices a closed connection in its own time, so the next seed could still count these.
            for index in range(len(protocols)):
                comparison.run(index, [Command.of("RESET")])


def test_glob_patterns(node, reference, protocol):
    for seed in SEEDS:
        sequence = Sequence(f"globs {protocol} {seed}", reference.current)
        with Comparison(node, reference, title(seed), [protocol]) as comparison:
            comparison.run(0, [Command.of("SET", key, 1) for key in KEYS])
            comparison.run(0, [Command.of("KEYS", sequence.glob()) for _ in range(50)])
            comparison.compare_scans(0, ["MATCH", sequence.glob(), "COUNT", "3"])
