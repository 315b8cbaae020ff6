"""Redis, SSE and WebSocket receivers, each made to give the Python client's events. `next` may be cancelled."""

import asyncio
import contextlib
import json
import socket
from time import monotonic
from urllib.parse import urlencode

import hiredis
from websockets.asyncio.client import connect
from websockets.exceptions import InvalidStatus, WebSocketException

from bench.lan import NODE, TOKEN
from seawall import Deleted, Loss, Message, Put, Reset, Synced, TooSlow, Unavailable
from tests.soak.fabrics import TIMEOUT
from tests.support.raw import packed

BROKEN = OSError, EOFError, WebSocketException
CREDIT = 32


class Refused(Exception):
    """The node politely said to come back later."""


async def subscribed(topic, transport, **options):
    """A datagram receiver has three seconds to answer the node, which a busy machine can overrun: it may try twice."""
    if transport != "tcp":
        with contextlib.suppress(Unavailable):
            return await topic.subscribe(transport=transport, **options)
    return await topic.subscribe(transport=transport, **options)


def request(path):
    return f"GET {path} HTTP/1.1\r\nHost: {NODE}\r\nAuthorization: Bearer {TOKEN}\r\n\r\n".encode()


@contextlib.asynccontextmanager
async def stream(port):
    """Its buffers are small, so that the node feels a stall. It ends abruptly."""
    with socket.socket() as sock:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16_384)
        sock.setblocking(False)
        await asyncio.get_running_loop().sock_connect(sock, (NODE, port))
        reader, writer = await asyncio.open_connection(sock=socket.socket(fileno=sock.detach()), limit=16_384)
    try:
        yield reader, writer
    finally:
        writer.transport.abort()
        with contextlib.suppress(OSError):
            await writer.wait_closed()


class Redis:
    def __init__(self, reader):
        self._reader, self._parser = reader, hiredis.Reader()
        self.topic = None  # of the last message

    async def reply(self):
        while (reply := self._parser.gets()) is False:
            if not (data := await self._reader.read(4096)):
                raise EOFError("the node closed the connection")
            self._parser.feed(data)
        if isinstance(reply, hiredis.ReplyError):
            raise Refused(reply) if str(reply).startswith(("OVERLOADED", "UNAVAILABLE")) else reply
        return reply

    async def next(self):
        *_, topic, value = await self.reply()
        self.topic = topic.decode()
        return Message(json.loads(value), None, "")


@contextlib.asynccontextmanager
async def redis(node, name, *command):
    async with stream(node.port) as (reader, writer):
        writer.write(packed(("AUTH", TOKEN), ("CLIENT", "SETNAME", name), command))
        connection = Redis(reader)
        for _ in range(3):
            await connection.reply()
        yield connection


def event_of(text):
    """None for what is no item of the feed."""
    match json.loads(text):
        case {"type": "message", "value": value, "key": key, "position": position}:
            return Message(value, key, position)
        case {"type": "loss", "count": count, "reason": reason, "position": position}:
            return Loss(count, reason, position)
        case {"type": "put", "key": key, "value": value, "position": position}:
            return Put(key, value, position)
        case {"type": "deleted", "key": key, "position": position}:
            return Deleted(key, position)
        case {"type": "reset", "reason": reason}:
            return Reset(reason)
        case {"type": "synced", "position": position}:
            return Synced(position)
        case {"type": "error", "error": "tooslow", "message": message}:
            raise TooSlow(message)
        case {"type": "error", "error": "overloaded" | "unavailable", "message": message}:
            raise Refused(message)
        case {"type": "open" | "state" | "ping"}:
            return None
    raise AssertionError(f"unexpected event: {text}")


class Sse:
    def __init__(self, reader):
        self._reader = reader

    async def next(self):
        while True:
            line = await self._reader.readuntil()
            if line.startswith(b"data: ") and (event := event_of(line[6:])):
                return event


@contextlib.asynccontextmanager
async def sse(node, path, **options):
    async with stream(node.http_port) as (reader, writer):
        writer.write(request(f"{path}?{urlencode(options)}"))
        status = (await reader.readuntil(b"\r\n\r\n")).split()[1]
        if status == b"503":
            raise Refused(status)
        assert status == b"200", status
        yield Sse(reader)


class WebSocket:
    """It reports only as `next` is called, so a reader that waits must call again now and then."""

    def __init__(self, connection):
        self._connection, self._taken, self._reported, self._reported_at = connection, 0, 0, 0

    async def next(self):
        unreported = self._taken - self._reported
        if unreported >= CREDIT // 2 or (unreported and monotonic() > self._reported_at + 0.1):
            await self._report()
        while not (event := event_of(await self._connection.recv())):
            pass
        self._taken += 1
        return event

    async def _report(self):
        with contextlib.suppress(WebSocketException):  # why it was closed is still to be read
            await self._connection.send(json.dumps({"taken": self._taken, "window": CREDIT}))
        self._reported, self._reported_at = self._taken, monotonic()


@contextlib.asynccontextmanager
async def websocket(node, path, **options):
    url = f"ws://{NODE}:{node.http_port}{path}?{urlencode(options | {'credit': CREDIT})}"
    patient = {"open_timeout": TIMEOUT, "ping_interval": None, "max_queue": None}
    try:
        connection = await connect(url, additional_headers={"Authorization": f"Bearer {TOKEN}"}, proxy=None, **patient)
    except InvalidStatus as error:
        raise Refused(error) if error.response.status_code == 503 else AssertionError(error) from None
    async with connection:
        yield WebSocket(connection)


BROWSERS = {"sse": sse, "websocket": websocket}
