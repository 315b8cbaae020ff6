"""Keys that everybody uses, and names that are used once and must then be forgotten."""

import asyncio
from collections import Counter, deque
from time import monotonic

from tests.soak.fabrics import TIMEOUT

MAX_STALE = 0.5


async def near_cache(fabric):
    """Another client writes. No read may be older than `max_stale`, through a cache, a replica or both."""
    async with fabric.connect() as other:
        maps = [
            other.map("flags", max_stale=MAX_STALE, **options)
            for options in ({"near_cache": 100}, {"read_from": "replica"}, {"near_cache": 100, "read_from": "replica"})
        ]
        recent, least, number = deque(), 0, 0
        while await fabric.rest(0.1):
            number += 1
            await fabric.client.map("flags").set("hot", number)
            recent.append((monotonic(), number))
            while recent[0][0] < monotonic() - MAX_STALE and len(recent) > 1:
                least = recent.popleft()[1]
            got = await asyncio.gather(*(flags.get("hot", 0) for flags in maps * 5))
            assert least <= min(got) and max(got) <= number, f"read {got}, where {least} to {number} are fresh"
            assert await maps[0].get(f"absent{number}") is None


async def cached(fabric):
    rng = fabric.rng("cached")

    @fabric.client.cached(ttl=1, stale=1, name="square")
    async def square(number: int) -> int:
        await asyncio.sleep(0.02)
        return number * number

    while await fabric.rest(0.2):
        numbers = [*rng.choices(range(3), k=10), next(fabric.serial)]
        assert await asyncio.gather(*map(square, numbers)) == [number * number for number in numbers]
        if rng.random() < 0.1:
            await square.invalidate(0)


async def counters(fabric):
    likes, counts, added = fabric.client.counter("likes"), fabric.client.map("counts"), Counter()
    rng, total = fabric.rng("counters"), 0
    while await fabric.rest(0.1):
        for key in rng.choices("abcdefgh", k=20):
            likes.add(key)
            added[key] += 1
        got = await asyncio.gather(*(counts.incr("hot") for _ in range(5)))
        assert got == [*range(total + 1, total + 6)], f"{got} follow {total}: one was lost or repeated"
        total += 5
    async with asyncio.timeout(TIMEOUT):
        await likes.flush()
    assert await fabric.client.map("likes").get_many(added) == added


async def limiters(fabric):
    limiter = fabric.client.limiter("logins", "3/min")
    while await fabric.rest(0.2):
        mark, caller = fabric.faults.mark, next(fabric.serial)
        verdicts = await asyncio.gather(*(limiter.check(caller) for _ in range(5)))
        if not fabric.faults.since(mark) and not any(verdict.local for verdict in verdicts):
            assert sum(verdict.allowed for verdict in verdicts) == 3, verdicts


async def one_offs(fabric):
    client = fabric.client
    while await fabric.rest(0.2):
        number = next(fabric.serial)
        await asyncio.gather(
            client.map("sessions").set_many({f"{number}.{n}": "x" * 200 for n in range(5)}, ttl=2),
            client.map(f"once{number}").set("key", number, ttl=1),
            client.topic(f"once.unheard.{number}").publish(number),
        )
        topic = client.topic(f"once.{number}")
        async with topic.subscribe() as feed:
            await topic.publish(number)
            assert (event := await feed.next(TIMEOUT)).value == number, event


USERS = near_cache, cached, counters, limiters, one_offs
