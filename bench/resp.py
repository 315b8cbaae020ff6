"""A blocking RESP connection, light enough that the server is what is measured."""

import itertools
import select
import socket
import time
from collections.abc import Iterable, Iterator
from typing import Any, Self

import hiredis

from bench.servers import LOOPBACK, START_SECONDS

Word = bytes | str | int
Chunk = tuple[bytes, int]
"""Encoded commands, and how many they are."""


def chunks(commands: Iterable[tuple[Word, ...]], size: int = 500) -> Iterator[Chunk]:
    encoded = map(hiredis.pack_command, commands)
    while chunk := list(itertools.islice(encoded, size)):
        yield b"".join(chunk), len(chunk)


class Connection:
    def __init__(self, port: int) -> None:
        self.socket = socket.create_connection((LOOPBACK, port), timeout=30)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._reader = hiredis.Reader()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.socket.close()

    def send(self, *command: Word) -> None:
        self.socket.sendall(hiredis.pack_command(command))

    def read(self) -> Any:
        while (reply := self._reader.gets()) is False:
            if not (data := self.socket.recv(1 << 16)):
                raise ConnectionError("the server closed the connection")
            self._reader.feed(data)
        if isinstance(reply, hiredis.ReplyError):
            raise reply
        return reply

    def has_reply(self, within: float) -> bool:
        """Whether a reply has begun to arrive."""
        return self._reader.has_data() or bool(select.select([self.socket], [], [], within)[0])

    def call(self, *command: Word) -> Any:
        self.send(*command)
        return self.read()

    def pipeline(self, chunks: Iterable[Chunk]) -> list[Any]:
        """Keeps a chunk ahead of the replies, so that the server never waits."""
        replies, owed = [], 0
        for data, count in chunks:
            self.socket.sendall(data)
            replies += [self.read() for _ in range(owed)]
            owed = count
        return replies + [self.read() for _ in range(owed)]

    def count_keys(self) -> int:
        """Waits for a server that is still loading its data."""
        deadline = time.monotonic() + START_SECONDS
        while True:
            try:
                return self.call("DBSIZE")
            except hiredis.ReplyError as error:
                if not str(error).startswith("LOADING") or time.monotonic() > deadline:
                    raise
            time.sleep(0.01)
