"""A herd of watchers that all need a snapshot of one map, as after a restart, and what that costs another client."""

import contextlib
import math
import multiprocessing
import os
import re
import select
import socket
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

from hiredis import pack_command

from bench.resp import Connection, chunks
from bench.scenario import Figures, Scenario, Target, figure
from bench.servers import LOOPBACK, running

WATCHERS, KEYS, VALUE_BYTES = 2000, 100_000, 50
FIRST_WINDOW, MAX_WINDOW = 32, 16_384
PING_EVERY_S, DEAD_AFTER_MS = 2.5, 10_000
CALL_EVERY_S = 0.005
TIMEOUT_S = 180

_PUSH = re.compile(rb">\d\r\n(?:\+|\$\d+\r\n)([a-z-]+)\r\n")
_ENTRIES = re.compile(rb":1\r\n\*(\d+)\r\n")
_EVENTS = re.compile(rb":1\r\n:\d+\r\n(?::\d+\r\n|\*\d+\r\n(?::\d+\r\n)+)\*(\d+)\r\n")
_STATE_SLOW = b":1\r\n$4\r\nslow"
_buffer = bytearray(2 << 20)


class Watcher:
    """Gives credit and pings as the Python client does. It reads only the heads of pushes, so one core can run all.

    No key or value has a `>`, which is how it finds them.
    """

    def __init__(self, port: int) -> None:
        self.socket = socket.create_connection((LOOPBACK, port))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.synced_at = math.inf
        self.entries = self.events = self.resets = 0
        self.was_slow = False
        self._window, self._granted, self._unread = FIRST_WINDOW, 0, b""
        self.send("HELLO", 3)
        self.send("SW.HELLO", 1, os.urandom(16), 0, DEAD_AFTER_MS)
        self._watching = False

    def send(self, *command: bytes | str | int) -> None:
        self.socket.sendall(pack_command(command))

    def read(self) -> None:
        kept = len(self._unread)
        _buffer[:kept] = self._unread
        end = kept + self.socket.recv_into(memoryview(_buffer)[kept:])
        if end == kept:
            raise ConnectionError("the node closed a watcher's connection")
        if not self._watching:
            self._watching = _buffer.find(b"max_value", 0, end) >= 0
            if self._watching:
                self.send("SW.WATCH", 1, 10_000, "herd", "since", "old-1", "window", self._window)
            return
        at = _buffer.find(b">", 0, end)
        while at >= 0 and self._take_push(at, end):
            at = _buffer.find(b">", at + 1, end)
        self._unread = bytes(_buffer[at:end]) if at >= 0 else b""
        if (taken := self.resets + self.entries + self.events + (self.synced_at < math.inf)) > self._granted:
            self._granted, self._window = taken, min(MAX_WINDOW, 4 * self._window)
            self.send("SW.CREDIT", 1, taken, self._window, 0)

    def _take_push(self, at: int, end: int) -> bool:
        """Returns false if its head has not all come yet."""
        if not (push := _PUSH.match(_buffer, at, end)):
            return False
        kind = push[1]
        if kind in (b"entries", b"events"):
            if not (head := (_ENTRIES if kind == b"entries" else _EVENTS).match(_buffer, push.end(), end)):
                return False
            self.entries += int(head[1]) // 2 if kind == b"entries" else 0
            self.events += int(head[1]) // 3 if kind == b"events" else 0
        elif kind == b"reset":
            self.resets += 1
        elif kind == b"synced":
            self.synced_at = time.monotonic()
        elif kind == b"state":
            self.was_slow |= _buffer.startswith(_STATE_SLOW, push.end(), end)
        elif kind == b"end":
            raise ConnectionError(f"the node ended a watch: {_buffer[at:end]!r}")
        return True


def _watch_all(port: int, count: int, keys: int) -> Figures:
    """With a `count` of 0 it only gets its process started."""
    if not count:
        return {}
    with select.epoll() as poller, contextlib.ExitStack() as stack:
        start, watchers = time.monotonic(), dict[int, Watcher]()
        unsynced, ping_at = count, start + PING_EVERY_S
        while unsynced and (now := time.monotonic()) < start + TIMEOUT_S:
            for _ in range(min(100, count - len(watchers))):
                watcher = Watcher(port)
                watchers[stack.enter_context(watcher.socket).fileno()] = watcher
                poller.register(watcher.socket, select.EPOLLIN)
            for number, _ in poller.poll(0.1 if len(watchers) == count else 0):
                watcher = watchers[number]
                was_synced = watcher.synced_at < math.inf
                watcher.read()
                unsynced -= (watcher.synced_at < math.inf) - was_synced
            if now >= ping_at:
                ping_at = now + PING_EVERY_S
                for watcher in watchers.values():
                    watcher.send("SW.PING")
    herd = watchers.values()
    times = sorted(watcher.synced_at - start for watcher in herd)
    return {
        "first synced s": times[0],
        "half synced s": statistics.median(times),
        "all synced s": times[-1],
        "called slow": sum(watcher.was_slow for watcher in herd),
        "unanswered": unsynced,
        "missing": sum(watcher.entries + watcher.events < keys for watcher in herd),
        "wrong": sum(watcher.resets != 1 or watcher.entries > keys for watcher in herd),
    }


def herd(changing: bool, watchers: int = WATCHERS, keys: int = KEYS) -> Figures:
    """If `changing`, one in ten of the other client's calls is a write to the map."""
    value = b"v" * VALUE_BYTES
    # The watchers share the load's core, so they yield that to the client whose latency is measured.
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), os.nice, (10,))
    with pool, tempfile.TemporaryDirectory(prefix="seawall-bench-") as data:
        pool.submit(_watch_all, 0, 0, 0).result()
        with running("seawall", data) as server, Connection(server.port) as connection:
            connection.pipeline(chunks(("SET", f"herd:k{n}", value) for n in range(keys)))
        with running("seawall", data) as server, Connection(server.port) as other:
            other.count_keys()
            cpu_before, waits_ms, sent, start = server.cpu_seconds(), [], 0, time.monotonic()
            watching = pool.submit(_watch_all, server.port, watchers, keys)
            while (sending := not watching.done()) or len(waits_ms) < sent:
                until_due = start + sent * CALL_EVERY_S - time.monotonic()
                if sending and until_due <= 0:
                    key = f"herd:k{sent * 7919 % keys}"
                    other.send(*(("SET", key, value) if changing and sent % 10 == 0 else ("GET", key)))
                    sent += 1
                elif not sending or other.has_reply(until_due):
                    other.read()
                    waits_ms.append(1000 * (time.monotonic() - start - len(waits_ms) * CALL_EVERY_S))
            return watching.result() | {
                "node CPU s": server.cpu_seconds() - cpu_before,
                "other's p99 ms": statistics.quantiles(waits_ms, n=100, method="inclusive")[-1],
                "peak MB": server.peak_mb(),
            }


_SUBJECTS = {"seawall": lambda: herd(changing=False), "seawall, changing": lambda: herd(changing=True)}

SCENARIO = Scenario(
    "watch-herd",
    "After `kill -9`, 2,000 watchers return to a map of 100,000 values of 50 B. Another client makes a call every 5 ms;"
    " in `changing`, 20 a second are writes to that map.",
    _SUBJECTS,
    [
        Target(f"{subject}: {name}", figure(name, subject), comparison, bound)
        for subject in _SUBJECTS
        for name, comparison, bound in (
            ("first synced s", "at most", 3),
            ("node CPU s", "at most", 28),
            ("other's p99 ms", "under", 50),
        )
    ],
)
