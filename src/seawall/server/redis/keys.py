"""Redis's commands on keys, as operations of the engine."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from seawall.base import glob
from seawall.base.limits import MAX_KEY_BYTES, MIB
from seawall.engine import contract as ops
from seawall.node.calls import call
from seawall.server.resp import arguments, replies
from seawall.server.resp.arguments import Refusal, syntax_error, wrong_arity
from seawall.server.resp.replies import Reply
from seawall.wire import resp
from seawall.wire.resp.parser import Command

if TYPE_CHECKING:
    from seawall.server.redis.session import RedisSession

MAX_SCAN_COUNT = 100_000
KEYS_PER_PAGE = 1000
MAX_KEYS_REPLY_BYTES = 256 * MIB

_TYPES = (b"string", b"list", b"set", b"zset", b"hash", b"stream")


def get_run(session: RedisSession, keys: Sequence[bytes]) -> bool:
    null = session.null
    session.read(ops.Get(session.db, keys), lambda found: replies.values(found, null), len(keys))
    return True


def set_run(session: RedisSession, keys: Sequence[bytes], values: Sequence[bytes]) -> bool:
    if max(map(len, keys)) > MAX_KEY_BYTES:
        return False
    session.write(ops.Set(session.db, keys, values), lambda _: resp.OK * len(keys), len(keys))
    return True


def get(session: RedisSession, command: Command) -> None:
    get_run(session, command[1:])


def mget(session: RedisSession, command: Command) -> None:
    null = session.null
    session.read(ops.Get(session.db, command[1:]), lambda found: replies.array(found, null))


def set_(session: RedisSession, command: Command) -> None:
    _, key, value, *options = command
    given: dict[bytes, bytes] = {}
    while options:
        option = options.pop(0).upper()
        if option in (b"EX", b"PX") and options:
            given[option] = options.pop(0)
        elif option in (b"NX", b"XX", b"GET", b"KEEPTTL"):
            given[option] = b""
        else:
            raise syntax_error()
        if given.keys() >= {b"NX", b"XX"} or len(given.keys() & {b"EX", b"PX", b"KEEPTTL"}) > 1:
            raise syntax_error()
    ttl = ops.KEEP_TTL if b"KEEPTTL" in given else 0
    for option, unit in ((b"EX", 1000), (b"PX", 1)):
        if option in given:
            ttl = arguments.ttl(given[option], unit, "set")
    expect = ops.ABSENT if b"NX" in given else ops.PRESENT if b"XX" in given else ops.ANY
    swap, null = ops.Swap(session.db, key, value, expect, ttl), session.null
    if b"GET" in given:
        session.write_all([ops.Get(session.db, [key]), swap], lambda old, _: replies.values(old, null))
    else:
        session.write(swap, lambda version: resp.OK if version else null)


def setnx(session: RedisSession, command: Command) -> None:
    session.write(ops.Swap(session.db, command[1], command[2], ops.ABSENT), lambda version: resp.integer(version > 0))


def setex(session: RedisSession, command: Command) -> None:
    name = command[0].lower().decode()
    ttl = arguments.ttl(command[2], 1000 if name == "setex" else 1, name)
    session.write(ops.Set(session.db, [command[1]], [command[3]], ttl), replies.ok)


def mset(session: RedisSession, command: Command) -> None:
    if len(command) % 2 == 0:
        raise wrong_arity("mset")
    session.write(ops.Set(session.db, command[1::2], command[2::2]), replies.ok)


def getdel(session: RedisSession, command: Command) -> None:
    keys, null = command[1:], session.null
    session.write_all(
        [ops.Get(session.db, keys), ops.Delete(session.db, keys)], lambda old, _: replies.values(old, null)
    )


def delete(session: RedisSession, command: Command) -> None:
    session.write(ops.Delete(session.db, command[1:]), resp.integer)


def exists(session: RedisSession, command: Command) -> None:
    batch: list[ops.Op] = [ops.Inspect(session.db, key, False) for key in command[1:]]
    session.read_all(batch, lambda *found: resp.integer(len(found) - found.count(None)))


def type_(session: RedisSession, command: Command) -> None:
    session.read(ops.Inspect(session.db, command[1], False), lambda entry: b"+string\r\n" if entry else b"+none\r\n")


def increment(session: RedisSession, command: Command) -> None:
    amount = arguments.integer(command[2]) if len(command) > 2 else 1
    if command[0].lower().startswith(b"decr"):
        amount = -amount
        if amount not in arguments.INT64:
            raise Refusal("ERR decrement would overflow")
    session.write(ops.Increment(session.db, command[1], amount), resp.integer)


def expire(session: RedisSession, command: Command) -> None:
    only: set[Any] = set()
    for option in command[3:]:
        if option.upper() not in (b"NX", b"XX", b"GT", b"LT"):
            raise Refusal(f"ERR Unsupported option {arguments.text(option)}".strip("\r\n"))
        only.add(option.upper().decode())
    if "NX" in only and len(only) > 1:
        raise Refusal("ERR NX and XX, GT or LT options at the same time are not compatible")
    if only >= {"GT", "LT"}:
        raise Refusal("ERR GT and LT options at the same time are not compatible")
    name = command[0].lower().decode()
    ttl = arguments.ttl(command[2], 1000 if name == "expire" else 1, name, positive=False)
    session.write(ops.Expire(session.db, command[1], ttl, tuple(only)), resp.integer)


def persist(session: RedisSession, command: Command) -> None:
    session.write(ops.Expire(session.db, command[1], None), resp.integer)


def ttl_(session: RedisSession, command: Command) -> None:
    unit = 1000 if command[0].lower() == b"ttl" else 1

    def reply(entry: ops.Entry | None) -> bytes:
        return resp.integer(-2 if entry is None else -1 if entry.ttl < 0 else (entry.ttl + unit // 2) // unit)

    session.read(ops.Inspect(session.db, command[1], False), reply)


def keys(session: RedisSession, command: Command) -> None:
    matches, name = glob.matcher(command[1]), _only_map(command[1])
    scan = ops.Scan(session.db, name, 0, 0, with_values=False)
    if session.may_wait:
        session.rights.check(scan)
        session.wait_for(_keys_by_pages(session, name, matches))
    else:  # in a transaction, nothing may come between it and the other commands
        session.read(scan, lambda page: replies.array([key for key in page.keys if matches(key)], b""))


async def _keys_by_pages(session: RedisSession, name: bytes | None, matches: glob.Matcher) -> None:
    """Other clients are served between pages. A key that is deleted and set again meanwhile is listed at most once."""
    listed: set[bytes] = set()
    frames: list[bytes] = []
    cursor = size = 0
    while session.connection.open:
        (page,) = await call(session.node.read, ops.Scan(session.db, name, cursor, KEYS_PER_PAGE, with_values=False))
        found = [key for key in filter(matches, page.keys) if key not in listed]
        listed.update(found)
        frames.append(b"".join(map(resp.bulk, found)))
        if (size := size + len(frames[-1])) > MAX_KEYS_REPLY_BYTES:
            raise Refusal(f"ERR the keys that match take over {MAX_KEYS_REPLY_BYTES // MIB} MiB: list them with SCAN")
        if not (cursor := page.cursor):
            for frame in (b"*%d\r\n" % len(listed), *filter(None, frames)):
                session.say(frame)
            return
        await asyncio.sleep(0)  # the embedded engine answers without giving the event loop a turn


def scan(session: RedisSession, command: Command) -> None:
    if not command[1].isdigit() or len(command[1]) > 20 or int(command[1]) >= 2**64:
        raise Refusal("ERR invalid cursor")
    pattern, count, kind = b"*", 10, b"string"
    for option, argument in zip(command[2::2], command[3::2], strict=False):
        match option.upper():
            case b"MATCH":
                pattern = argument
            case b"COUNT" if (count := arguments.integer(argument)) >= 1:
                pass
            case b"TYPE":
                if (kind := argument.lower()) not in _TYPES:
                    raise Refusal(f"ERR unknown type name '{arguments.text(argument)}'")
            case _:
                raise syntax_error()
    if len(command) % 2:
        raise syntax_error()
    matches = glob.matcher(pattern)

    def reply(page: ops.KeyPage) -> Reply:
        found = list(filter(matches, page.keys)) if kind == b"string" else []
        return replies.array(found, b"", b"*2\r\n" + resp.bulk(b"%d" % page.cursor))

    session.read(ops.Scan(session.db, None, int(command[1]), min(count, MAX_SCAN_COUNT), with_values=False), reply)


def dbsize(session: RedisSession, command: Command) -> None:
    session.read(ops.Count(session.db), resp.integer)


def flush(session: RedisSession, command: Command) -> None:
    if [option.upper() for option in command[1:]] not in ([], [b"SYNC"], [b"ASYNC"]):
        raise syntax_error()
    session.write(ops.Clear(session.db if command[0].lower() == b"flushdb" else None), replies.ok)


def _only_map(pattern: bytes) -> bytes | None:
    """The one map whose keys a pattern can match, if it spells out a map's name."""
    name, colon, _ = pattern.partition(b":")
    return name if colon and name == name.translate(None, b"*?[\\") else None
