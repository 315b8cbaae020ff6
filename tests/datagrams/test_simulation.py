"""SIMULATION_SEEDS sets how many seeds run."""

from bisect import bisect_left

import pytest

from seawall.wire.udp import asker, recovery
from tests.datagrams.world import Weather, World
from tests.support import quick

SEEDS = quick.seeds(3, few=1)


def stream(world, seconds, each_10_ms, size=400):
    """A message of the usual size fills a datagram."""
    for _ in range(round(seconds * 100)):
        world.publish([size] * each_10_ms)
        world.run(0.01)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_hundred_receivers_keep_order_and_exact_accounts_on_bad_networks(seed):
    world = World(seed, *[(10**7, 10**8, 1.0, 10**8), (10**5, 10**6, 0.3, 10**8), (10**6, 10**5, 0.1, 10**5)][seed % 3])
    rng = world.rng

    def add(behind=0):
        weather = Weather(
            loss=rng.choice([0, 0.05, 0.3, rng.uniform(0, 0.3)]),
            bursts=rng.choice([0, 0.01]),
            jitter=rng.choice([0, 0.002, 0.03]),
            copies=rng.choice([0, 0.1]),
            mischief=rng.choice([0, 0.05]),
        )
        policy = rng.choice(["drop", "drop", "conflate", "disconnect"])
        max_lag = rng.choice([30, 10_000] if policy != "conflate" else [0, 30])
        world.add(weather, rng.random() < 0.8, policy, max_lag, rng.choice([None, None, 0, 5]), behind)

    for _ in range(100):
        add()
    for _ in range(120):
        sizes = [rng.choice([0, 10, 10, 50, 50, 450]) for _ in range(rng.choice([1, 1, 3, 25]))]
        world.publish(sizes + [rng.randrange(400, 6000)] * (rng.random() < 0.1))
        if rng.random() < 0.08:
            rng.choice([app for app in world.apps if not app.ended]).leave()
            add(behind=rng.choice([0, 3, 40, 10**6]))
        if rng.random() < 0.02:
            world.fail_over()
        world.run(rng.choice([0, 0.001, 0.02, 0.06]))
    world.run(1)
    world.finish()
    assert world.counts["repair"] and any(app.lost for app in world.apps) and world.hub.totals.conflated


@pytest.mark.parametrize("multicast", [False, True])
def test_moderate_loss_reordering_and_mischief_cost_nothing(multicast):
    world = World(1)
    apps = [world.add(Weather(0.05, jitter=0.002, copies=0.05, mischief=0.05), multicast) for _ in range(4)]
    stream(world, 2, 5)
    world.publish([100_000, 10])
    world.run(1)
    assert [(app.delivered, app.lost) for app in apps] == [(world.head, 0)] * 4


def test_a_piece_that_everyone_misses_is_sent_again_once():
    world, weather = World(1), Weather(loss=1)
    apps = [world.add(weather, multicast=True) for _ in range(100)]
    world.publish([10])
    world.run(0.002)
    weather.loss = 0  # only a heartbeat can now show that it is missing
    world.run(0.2)
    assert all(app.delivered == 1 for app in apps) and world.counts["repair"] == 1


def test_a_piece_that_one_misses_is_not_sent_to_the_group_again():
    world = World(1)
    lossy, _ = world.add(Weather(loss=0.1), multicast=True), world.add(Weather(), multicast=True)
    stream(world, 1, 5)
    world.run(1)
    assert lossy.delivered == 500 and len(world.group.sent) == 500 + world.counts["heartbeat"]


def test_an_outage_longer_than_the_buffers_is_a_loss_of_exactly_what_it_took():
    world = World(1, repair_age=0.2)
    app = world.add(Weather(), multicast=False)
    stream(world, 0.1, 1)
    app.weather.loss = 1
    stream(world, 0.37, 1)
    world.run(2)
    app.weather.loss = 0
    world.run(1)
    assert app.reasons == {recovery.NOT_REPAIRED: 37}
    stream(world, 0.1, 1)
    world.finish()
    assert app.delivered == 20


def test_a_late_joiner_gets_what_the_group_still_has():
    world = World(1, repair_age=0.5)
    world.add(Weather(), multicast=True)
    stream(world, 1, 3, size=100)
    world.publish([3000])
    world.run(0.01)
    recent, old, fresh = (world.add(Weather(), multicast=True, behind=behind) for behind in (50, 250, 0))
    world.finish()
    assert (recent.delivered, recent.lost, fresh.delivered, fresh.lost) == (50, 0, 0, 0)
    assert 130 < old.delivered < 160 and old.lost == 250 - old.delivered


def test_a_late_joiner_is_told_at_once_what_it_missed_and_is_no_crybaby_for_asking():
    world = World(1)
    world.add(Weather(), multicast=True)
    world.publish([400] * 3000)
    world.run(0.7)
    late = world.add(Weather(), multicast=True, behind=3000)
    world.run(0.8)
    assert (late.delivered, late.member.state) == (3000, "live")


def test_a_long_replay_for_the_first_in_a_group_does_not_hold_up_the_next():
    world = World(1, rate=200_000)
    world.publish([400] * 3000)
    first, live = world.add(Weather(), multicast=True, behind=3000), world.add(Weather(), multicast=True)
    world.publish([10])
    world.run(0.5)
    assert live.delivered == 1 and first.delivered > 50
    world.finish()


def test_large_messages_that_fill_the_queues_hold_up_no_small_ones():
    world = World(1, rate=100_000, memory=150_000)
    large = [world.add(Weather(), multicast=False) for _ in range(4)]
    world.publish([200_000])
    world.run(0.01)
    small = world.add(Weather(), multicast=False)
    world.publish([10])
    world.run(0.1)
    assert small.delivered == 1 and world.limits.queued < 250_000
    world.finish()
    assert all(app.delivered == 2 for app in large)


def test_a_crybaby_is_marked_capped_muted_and_forgiven_and_costs_the_others_nothing():
    world = World(1, rate=1_100_000)
    crybaby, other = world.add(Weather(loss=0.5), multicast=True), world.add(Weather(loss=0.02), multicast=True)
    stream(world, 1, 20)
    assert crybaby.member.state == "slow" and "retransmissions a second" in crybaby.member.health.reason
    stream(world, 5, 20)
    assert [push[2] for push in crybaby.pushes if push[0] == b"muted"] == [10_000]
    assert "gets no repairs" in crybaby.member.health.reason
    repairs = len(crybaby.own.sent)
    assert repairs <= asker.SAVED + asker.SHARE * world.head + asker.FREE_RATE * 6
    stream(world, 1, 20)
    world.run(0.2)
    assert len(crybaby.own.sent) == repairs and crybaby.reasons[recovery.MUTED] and crybaby.number > world.head - 10
    assert (other.delivered, other.member.state) == (world.head, "live")

    crybaby.weather.loss = 0.05
    world.run(12)
    lost = crybaby.lost
    stream(world, 0.5, 20)
    world.run(1)
    assert (crybaby.lost, crybaby.member.state) == (lost, "live")
    world.finish()


def test_many_crybabies_stay_within_the_repair_rate_and_leave_room_for_the_sound():
    world = World(1, repair_rate=200_000)
    crybabies = [world.add(Weather(loss=0.5), multicast=False) for _ in range(8)]
    stream(world, 1, 5)
    sound = world.add(Weather(loss=0.05), multicast=False)
    stream(world, 2, 5)
    world.run(0.2)
    assert world.counts["repair"] * 500 < 200_000 * 3.3 and all(app.lost for app in crybabies) and not sound.lost
    world.finish()


def test_a_group_is_paced_to_its_rate_and_skips_what_that_leaves_too_far_behind():
    world = World(1, rate=500_000)
    app = world.add(Weather(), multicast=True, max_lag=500)
    world.publish([400] * 2000)
    world.run(1.5)
    times = [time for time, _ in world.group.sent]
    for start, time in enumerate(times):
        within_10_ms = world.group.sent[start : bisect_left(times, time + 0.01)]
        assert sum(size for _, size in within_10_ms) <= 500_000 * 0.015
    assert app.delivered >= 500 and set(app.reasons) == {recovery.NOT_SENT}
    world.finish()


def test_one_who_has_left_soon_cannot_read_the_group():
    world = World(1)
    staying, leaving = world.add(Weather(), multicast=True), world.add(Weather(), multicast=True)
    staying.push_delay = 2  # longer than repairs are kept
    known = {seal.key for seal in leaving.channel.keys}
    leaving.leave()
    stream(world, 1, 1)
    assert world.group.seal.key not in known
    world.run(1.2)
    world.finish()
    assert staying.delivered == 100


@pytest.mark.parametrize("multicast", [False, True])
def test_messages_that_overtake_word_of_their_epoch_wait_for_it(multicast):
    world = World(1)
    app = world.add(Weather(), multicast)
    app.push_delay = 0.5
    stream(world, 0.1, 1)
    world.fail_over()
    stream(world, 0.3, 1)
    assert app.delivered == 10
    world.finish()
    assert app.delivered == 40 and not world.counts["repair"]


def test_a_receiver_that_resumed_from_far_back_is_held_to_max_lag_once_it_has_caught_up():
    world = World(1)
    world.publish([10] * 500)
    app = world.add(Weather(), multicast=False, policy="disconnect", max_lag=50, behind=500)
    world.run(1)
    assert (app.delivered, app.ended) == (500, None)
    app.speed = 0
    stream(world, 0.2, 10, size=10)
    assert app.ended == "too slow"


def test_conflation_starves_no_hot_key():
    world = World(1)
    app, hot = world.add(Weather(), multicast=False, policy="conflate", max_lag=0, speed=5), set()
    for _ in range(600):
        world.publish([10] * 10, keys=20)
        world.publish([10], keys=1)
        world.run(0.01)
        hot.add(app.newest.get("k0"))
    assert len(hot) > 10 and app.number > world.head - 1500
    world.finish()
    assert not app.lost
