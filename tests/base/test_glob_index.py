import random

import pytest

from seawall.base import glob
from seawall.base.glob_index import GlobIndex

PIECES = [
    b"a",
    b"b",
    b".",
    b"ab",
    b"abba.abba",
    b"a" * 70,
    b"*",
    b"*",
    b"?",
    b"[ab]",
    b"[^a]",
    b"\\*",
    b"\\",
    b"[",
    b"]",
]
TEXT = [b"a", b"b", b".", b"ab", b"abba.abba", b"a" * 70, b"*", b"\\", b"]"]


@pytest.mark.parametrize("seed", range(10))
def test_it_finds_just_what_trying_every_pattern_finds_as_patterns_come_and_go(seed):
    rng, index, plain, matched = random.Random(seed), GlobIndex(), {}, 0
    for _ in range(1000):
        if plain and rng.random() < 0.3:
            pattern = rng.choice(list(plain))
            del plain[pattern]
            index.discard(pattern)
        else:
            pattern = b"".join(rng.choices(PIECES, k=rng.randint(0, 5)))
            plain[pattern] = glob.matcher(pattern)
            index.add(pattern)
        name = b"".join(rng.choices(TEXT, k=rng.randint(0, 5)))
        expected = sorted(pattern for pattern, matches in plain.items() if matches(name))
        assert sorted(index.matching(name)) == expected, name
        matched += len(expected)
    assert matched > 1000
