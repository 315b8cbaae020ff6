"""What is stored of a fabric as a whole: the format of its data, and how many copies a write needs."""

import asyncio
import contextlib
import logging
import math
import secrets
from time import monotonic

import msgspec

from seawall.engine.bounds import Bounds
from seawall.engine.clock import Clock
from seawall.engine.valkey.address import Address
from seawall.engine.valkey.dispatcher import Dispatcher
from seawall.engine.valkey.jobs import Job
from seawall.engine.valkey.shard import Shard
from seawall.errors import Error, Invalid, StorageError, Unavailable

log = logging.getLogger("seawall.engine")

FORMAT = 1
DEFAULT_COPIES = 2
START_SECONDS = 5.0

ONE_COPY = (
    "a crash of Valkey's machine can lose the last second or two of acknowledged writes, a failover those that the "
    "replica lacked, and a lost disk all of them"
)


class Charter(msgspec.Struct):
    format: int
    copies: int = DEFAULT_COPIES


async def join(dispatcher: Dispatcher, copies: int | None) -> None:
    """Connects, and takes up the fabric's charter, or stores the first."""
    charter = await _connect(dispatcher)
    if charter:
        _check_shards(dispatcher, charter.copies, count_replicas=False)
    else:
        _check_shards(dispatcher, copies or DEFAULT_COPIES, count_replicas=True)
        charter = await _store(dispatcher, copies or DEFAULT_COPIES, False, START_SECONDS)
    if copies not in (None, charter.copies):
        raise Invalid(
            f"the fabric has copies = {charter.copies} stored, not {copies}: leave out --copies, "
            f"or change it for all nodes with `seawall cluster copies URL {copies}`"
        )
    dispatcher.copies = charter.copies
    for partition in dispatcher.partitions:
        partition.confirmed = partition.era = 0  # so far, nothing has waited for a replica


async def follow(dispatcher: Dispatcher) -> None:
    """Takes up changes to the charter for as long as the node runs, and stores it again if Valkey has lost it."""
    while True:
        await asyncio.sleep(1)
        with contextlib.suppress(Error):
            charter = await _read(dispatcher, math.inf) or await _store(dispatcher, dispatcher.copies, False, 1)
            if charter.copies != dispatcher.copies:
                log.warning("the fabric now has copies = %d, where it had %d", charter.copies, dispatcher.copies)
                dispatcher.copies = charter.copies


async def amend(address: Address, copies: int | None) -> int:
    """Returns the copies that are stored afterwards."""
    unused = Bounds(max_memory=0, log_bytes=0, history_bytes=0, history_age=0, spool_age=0)
    dispatcher = Dispatcher(address, unused, secrets.token_hex(4).encode(), Clock().now)
    try:
        charter = await _connect(dispatcher)
        if not charter:
            raise Invalid(f"Valkey at {address} has no fabric with the prefix {address.prefix}: start a node first")
        if copies:
            _check_shards(dispatcher, copies, count_replicas=copies > charter.copies)
            dispatcher.copies = copies
            charter = await _store(dispatcher, copies, True, START_SECONDS)
        return charter.copies
    finally:
        dispatcher.close()


def unfit(shard: Shard, copies: int) -> str:
    """Why the shard, as it is set up, could lose data in silence."""
    if (policy := shard.info.get("maxmemory_policy", "noeviction")) != "noeviction":
        return f"Valkey at {shard.endpoint} may evict data, with its maxmemory-policy of {policy}: set it to noeviction"
    if copies == 1 and shard.info.get("aof_enabled") == "0":
        return f"Valkey at {shard.endpoint} has the only copy, and a restart would lose it: set appendonly to yes"
    return ""


def _check_shards(dispatcher: Dispatcher, copies: int, count_replicas: bool) -> None:
    for shard in dispatcher.routes.shards.values():
        if cause := unfit(shard, copies):
            raise Invalid(cause)
        if count_replicas and not shard.info:
            raise Unavailable(shard.trouble)
        if count_replicas and (servers := int(shard.info["connected_slaves"]) + 1) < copies:
            if servers > 1:
                raise Invalid(f"a write would need {copies} copies, and the shard at {shard.endpoint} has {servers}")
            raise Invalid(
                f"Valkey at {shard.endpoint} has no replica, and a write needs {copies} copies. Add replicas, or turn "
                f"on appendonly and pass --copies 1. With one copy, {ONE_COPY}"
            )


async def _connect(dispatcher: Dispatcher) -> Charter | None:
    await dispatcher.routes.open()
    await asyncio.gather(*[shard.tried.wait() for shard in dispatcher.routes.shards.values()])
    return await _read(dispatcher, START_SECONDS)


async def _read(dispatcher: Dispatcher, timeout: float) -> Charter | None:
    job = Job(False, monotonic() + timeout)
    job.read(dispatcher.partitions[0], b"fabric", ())
    return _decode((await dispatcher.run(job))[0])


async def _store(dispatcher: Dispatcher, copies: int, replace: bool, timeout: float) -> Charter:
    """Returns what is stored, which without `replace` may be another node's."""
    job = Job(True, monotonic() + timeout)
    job.write(dispatcher.partitions[0], b"fabric", (msgspec.json.encode(Charter(FORMAT, copies)), int(replace)))
    charter = _decode((await dispatcher.run(job))[0])
    assert charter
    return charter


def _decode(stored: bytes | None) -> Charter | None:
    if stored is None:
        return None
    try:
        charter = msgspec.json.decode(stored, type=Charter)
    except msgspec.DecodeError as error:
        raise StorageError(f"the fabric's record in Valkey is damaged: {error}") from None
    if charter.format != FORMAT:
        raise StorageError(
            f"the fabric in Valkey has format {charter.format}, and this Seawall knows {FORMAT}: upgrade it"
        )
    return charter
