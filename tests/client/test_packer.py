"""The client's commands as bytes, and the node's bytes as frames."""

import random

import hiredis

from seawall.client.connection.packer import LARGE_BYTES, Packer, parsed


def random_arguments(rng):
    sizes = 0, 1, 9, 10, 999, 1000, LARGE_BYTES - 1, LARGE_BYTES, 3 * LARGE_BYTES
    choices = *map(rng.randbytes, sizes), 0, 999, 1000, -1, 2**63 - 1, -(2**63), 10**30, "", "naïve"
    return rng.choices(choices, k=rng.choice([0, 1, 3, 8]))


def test_commands_are_encoded_as_hiredis_does_and_those_taken_back_leave_nothing():
    rng, packer = random.Random(1), Packer()
    for _ in range(100):
        expected = b""
        for _ in range(rng.randrange(5)):
            arguments, before = random_arguments(rng), packer.size()
            packer.begin(b"NAME", len(arguments))
            packer.add_all(arguments)
            if rng.random() < 0.3:
                packer.truncate(before)
            else:
                expected += hiredis.pack_command((b"NAME", *arguments))
            assert packer.size() == len(expected)
        assert b"".join(packer.take()) == expected


def test_a_large_argument_is_not_copied():
    packer, value = Packer(), bytes(LARGE_BYTES)
    packer.begin(b"NAME", 1)
    packer.add_bytes(value)
    assert any(piece is value for piece in packer.take())


def test_frames_are_the_same_however_the_bytes_are_split():
    rng = random.Random(1)
    frames = [[rng.randbytes(rng.choice([0, 10, 40_000]))] for _ in range(100)]
    data, reader, found = b"".join(hiredis.pack_command(tuple(frame)) for frame in frames), hiredis.Reader(), []
    while data:
        size = rng.choice([1, 100, 16_384, 100_000])
        found += parsed(reader, data[:size])
        data = data[size:]
    assert found == frames
