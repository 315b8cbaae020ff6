import asyncio

from seawall.client.connection.window import FIRST, Window


def test_only_lasting_slowness_counts_as_the_nodes():
    window, now = Window(), 0.0

    def trip(seconds):
        nonlocal now
        window.sent += window.room(now)
        assert window.probe_due(now)
        now += seconds
        window.granted(window.sent, 100, now)
        return window.time_for(1000)

    assert max(trip(seconds) for seconds in [0.001] * 10 + [5] + [0.001] * 10) < 0.02
    assert [trip(0.5) for _ in range(5)][-1] > 4.9
    assert window.room(now) == 100 and window.room(now + 2) == FIRST


async def test_a_window_that_lapses_with_more_than_its_new_size_unmarked_opens_again(fabric):
    prices = fabric.map("m")
    for count in (FIRST, 2 * FIRST):
        await asyncio.gather(*(prices.get("k") for _ in range(count)))
    fabric.session().core.window.lasts_s = 0
    assert await prices.incr("k") == 1


async def test_writes_that_the_node_holds_keep_no_read_waiting_and_stay_in_order(fabric):
    fabric.session().core.max_sent = 50
    topic = fabric.topic("t")
    async with topic.subscribe(on_slow="block", max_lag=1) as feed:
        await feed.pause()
        publishes = asyncio.gather(*(topic.publish(n, timeout=60) for n in range(200)))
        await asyncio.sleep(0)
        assert await fabric.map("m").get("k") is None and not publishes.done()
        await feed.resume()
        assert [(await feed.next(30)).value for _ in range(200)] == list(range(200))
        await publishes
