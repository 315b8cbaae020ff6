"""Looks at receivers as an operator does."""

from tests.support.waiting import until


async def receiver(fabric, name):
    return next((info for info in await fabric.receivers() if info.name == name), None)


async def in_state(fabric, name, state, **figures):
    async def reached():
        info = await receiver(fabric, name)
        return info and info.state == state and all(getattr(info, f) == v for f, v in figures.items()) and info

    return await until(reached)


async def read_until(feed, is_last):
    events = [await feed.next(30)]
    while not is_last(events[-1]):
        events.append(await feed.next(30))
    return events
