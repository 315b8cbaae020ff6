"""All the users of one fabric, from their start to the check that they have left nothing behind."""

import asyncio

from tests.soak import gauges, hot_keys, residents, visits
from tests.soak.fabrics import TIMEOUT
from tests.soak.killings import Killings, check_log
from tests.soak.mobs import Mobs
from tests.soak.writers import BOARD, TOPICS, BoardWriter, Publisher
from tests.support.waiting import until


async def load(fabric, findings, seconds):
    """Runs until the fabric's `ending` is set."""

    async def noted(subject, work):
        with findings.about(f"{fabric.name}: {subject}"):
            await work

    async with fabric.connect() as fabric.client:
        writers = {topic: Publisher(fabric, topic) for topic in TOPICS} | {BOARD: BoardWriter(fabric)}
        await asyncio.gather(*(writer.write() for writer in writers.values()))
        writing = asyncio.gather(*(noted(f"the writer of {name}", each.run()) for name, each in writers.items()))
        await asyncio.gather(*(noted(*user) for user in _users(fabric, writers, findings, seconds)))
        for writer in writers.values():
            writer.stopping = True
        await writing
        await noted("the map at the end", _map_is_as_written(fabric, writers[BOARD]))
    for node in fabric.nodes:
        await noted("a node at the end", _comes_to_rest(node))
        with findings.about(fabric.name):
            check_log(node)


def _users(fabric, writers, findings, seconds):
    for kind, transport in visits.KINDS:
        for lane in range(3 if (kind, transport) == ("topic", "tcp") else 2 if transport == "multicast" else 1):
            yield f"visits by {transport}", visits.churn(fabric, writers, findings, kind, transport, lane)
    for transport, policy in ("tcp", "spool"), ("udp", "conflate"), ("multicast", "drop"):
        yield f"the resident by {transport}", residents.subscriber(fabric, writers, transport, policy)
    for resident in residents.watcher, residents.mirrors, residents.pattern:
        yield f"the resident {resident.__name__}", resident(fabric, writers)
    for topic in TOPICS:
        yield f"the durable receiver of {topic}", residents.durable(fabric, writers[topic])
    for user in hot_keys.USERS:
        yield user.__name__, user(fabric)
    yield "mobs", Mobs(fabric).run()
    yield "killings", Killings(fabric, writers, seconds).run()


async def _map_is_as_written(fabric, writer):
    async def equal():
        return dict(await fabric.client.map(BOARD).items()) == writer.entries

    await until(equal, TIMEOUT)


async def _comes_to_rest(node):
    """It has no receiver, and no connection but the one that asks."""

    async def at_rest():
        figures = await asyncio.to_thread(gauges.metrics, node)
        left[:] = figures["seawall_receivers"], figures["seawall_connections"] - 1
        return not any(left)

    left = []
    try:
        await until(at_rest, TIMEOUT)
    except AssertionError as error:
        raise AssertionError(f"these many receivers and connections remain: {left}") from error
