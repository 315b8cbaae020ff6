"""Plain Redis subscribers that stop reading."""

import contextlib
import resource

import pytest
import redis

from tests.support.raw import Raw, info
from tests.support.waiting import wait_until


@pytest.mark.slow
def test_a_stalled_redis_py_subscriber_gets_everything_in_order_and_the_spool_is_cleaned_up(start_node):
    node = start_node("--feed-memory", "1MB", "--history-bytes", "1MB")
    with redis.Redis(port=node.port) as client, client.pubsub() as stalled:
        stalled.subscribe("t")
        stalled.get_message(timeout=30)
        for start in range(0, 30_000, 500):
            with client.pipeline(transaction=False) as pipeline:
                for n in range(start, start + 500):
                    pipeline.publish("t", b"%1000d" % n)
                pipeline.execute()
        assert info(node.port, "feed_memory") < 2 << 20 and info(node.port, "log_bytes") > 20 << 20
        assert [int(stalled.get_message(timeout=30)["data"]) for _ in range(30_000)] == list(range(30_000))
        wait_until(lambda: info(node.port, "log_bytes") < 2 << 20)


@pytest.mark.slow
def test_a_stalled_connection_still_gets_its_channels_and_patterns_in_the_order_published(start_node):
    node = start_node("--feed-memory", "256KB")
    with Raw(node.port, small_buffer=True) as stalled, Raw(node.port) as publisher:
        stalled.call("SUBSCRIBE a"), stalled.call("SUBSCRIBE b"), stalled.call("PSUBSCRIBE p*")
        for start in range(0, 6000, 200):
            publisher.send(
                *[["PUBLISH", ["a", "b", f"p{n % 50}"][n * n % 7 % 3], f"{n:500}"] for n in range(start, start + 200)]
            )
            assert [publisher.reply() for _ in range(200)] == [1] * 200
        assert [int(stalled.reply()[-1]) for _ in range(6000)] == list(range(6000))
        wait_until(lambda: info(node.port, "receivers") == 2)


@pytest.mark.parametrize("topics", [1, 1000])
@pytest.mark.slow
def test_1000_stalled_receivers_stay_inside_one_memory_budget(start_node, topics):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    node = start_node("--feed-memory", "32MB")
    with contextlib.ExitStack() as stack, Raw(node.port) as publisher:
        stalled = [stack.enter_context(Raw(node.port, small_buffer=True)) for _ in range(1000)]
        for n, raw in enumerate(stalled):
            raw.call(f"SUBSCRIBE t{n % topics}")
        for n in range(1000):
            publisher.send(*[["PUBLISH", f"t{n % topics}", bytes(1000)]] * 300)
            assert all(publisher.reply() for _ in range(300))
            if n % 100 == 99:
                assert info(node.port, "feed_memory") <= 33 << 20
        assert info(node.port, "receivers") == 1000
        assert all(stalled[-1].reply()[2] == bytes(1000) for _ in range(300))
