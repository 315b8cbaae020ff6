import random
import tracemalloc

import pytest

from seawall.base.limits import MAX_REQUEST_BEFORE_AUTH_BYTES
from seawall.wire.resp.commands import CommandReader
from seawall.wire.resp.inline import HttpRequest
from tests.support.raw import packed

AWKWARD = [
    b"",
    b"GET",
    b"k",
    b"\r\n",
    b"*",
    b"$",
    b"*2\r\n$1\r\na\r\n",
    b"\r\n*",
    b"\r\n$",
    b"*99999999\r\n",
    b"%20000",
    b"\0\xff",
]


def read_in_pieces(data, rng, reader=None):
    reader, commands, at = reader or CommandReader(), [], 0
    while at < len(data) and not reader.failure:
        size = rng.choice([1, 2, 7, 50, len(data)]) if rng else len(data)
        commands += reader.read(data[at : at + size])
        at += size
    return commands, reader.failure and str(reader.failure)


def random_commands(rng, words):
    return [[rng.choice(words) for _ in range(rng.randint(1, 5))] for _ in range(rng.randint(1, 12))]


def test_commands_come_out_the_same_however_the_bytes_are_cut():
    for seed in range(2000):
        rng = random.Random(seed)
        commands = random_commands(rng, AWKWARD + [b"plain", b"x" * 300] * rng.choice([0, 40]))
        assert read_in_pieces(packed(*commands), rng) == (commands, None), seed


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"*2147483647\r\n", "2,100,000 arguments"),
        (b"*1\r\n*2147483647\r\n", "expected '$', got '*'"),
        (b"*1\r\n~2147483647\r\n", "expected '$', got '~'"),
        (b"*1\r\n" * 100_000, "expected '$', got '*'"),
        (b"*1\r\n$99999999999\r\n", "64 MiB"),
        (b"*1\r\n$-1\r\n", "invalid bulk length"),
        (b"*1\r\n+PING\r\n", "expected '$', got '+'"),
        (b"*1\r\n$3\r\nPING\r\n", "not as long as its header says"),
        (b"*x\r\n", "invalid multibulk length"),
        (b"*" + b"1" * 30, "invalid multibulk length"),
        (b"x" * 70_000, "too big inline request"),
        (b'SET k "open\r\n', "unbalanced quotes"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_frame_is_named_after_the_good_ones_and_allocates_nothing_it_claims(data, cause):
    tracemalloc.start()
    commands, failure = read_in_pieces(packed("PING", "ECHO a") + data, None)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert commands == [[b"PING"], [b"ECHO", b"a"]]
    assert cause in failure
    assert peak < 5_000_000


def test_inline_commands_are_split_and_unquoted():
    data = b'\r\n  SET  "a b\\x41\\n" \'it\\\'s\' ""\nPING\r\n'
    assert read_in_pieces(data, random.Random(1)) == ([[b"SET", b"a bA\n", b"it's", b""], [b"PING"]], None)


@pytest.mark.parametrize("first_line", [b"GET / HTTP/1.1", b"POST /x HTTP/1.0", b"OPTIONS * HTTP/1.1", b"Host: a"])
def test_nothing_after_an_http_line_is_a_command(first_line):
    reader = CommandReader()
    assert reader.read(first_line + b"\r\n\r\nFLUSHALL\r\n") == []
    assert isinstance(reader.failure, HttpRequest)


def test_before_auth_a_request_must_be_small():
    reader = CommandReader(MAX_REQUEST_BEFORE_AUTH_BYTES)
    assert "before AUTH" in read_in_pieces(b"*2\r\n$4\r\nAUTH\r\n$20000\r\n", None, reader)[1]
