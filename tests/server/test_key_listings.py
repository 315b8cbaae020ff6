"""KEYS and SCAN move keys alone, a page at a time."""

import redis

from seawall.base.limits import MIB
from tests.support.raw import Raw


def test_listing_keys_leaves_their_values_in_valkey(valkey, start_node):
    valkey.call("CONFIG", "SET", "appendonly", "yes")
    node = start_node("--engine", valkey.url, "--copies", "1")
    keys = sorted(b"m:%d" % n for n in range(100))
    with redis.Redis("127.0.0.1", node.port) as client:
        client.mset(dict.fromkeys(keys, bytes(200_000)))
        before = valkey.call("INFO")["total_net_output_bytes"]
        assert client.keys("nothing*") == []
        assert sorted(client.keys("m:*")) == sorted(client.scan_iter()) == keys
        assert sorted(client.pipeline(transaction=True).keys().execute()[0]) == keys
    assert valkey.call("INFO")["total_net_output_bytes"] - before < 5 * MIB
    with Raw(node.port) as native:
        _, (cursor, sized) = native.go_native().call([b"SW.KEYS", b"1", b"5000", b"0"])
        assert (cursor, sorted(sized[::2]), sized[1::2]) == (0, keys, [200_000] * 100)
    assert valkey.call("INFO")["total_net_output_bytes"] - before < 5 * MIB


def test_keys_of_many_pages_keeps_its_place_among_other_commands(node):
    keys = sorted(b"m:%d" % n for n in range(3500))
    with redis.Redis("127.0.0.1", node.port) as client:
        for transaction in (False, True):
            pipeline = client.pipeline(transaction).mset(dict.fromkeys(keys, 1)).keys("m:*").flushdb().keys().ping()
            _, before, _, after, answered = pipeline.execute()
            assert (sorted(before), after, answered) == (keys, [], True)
