"""HTTP callers who arrive at random, whether or not those before them have been answered."""

import asyncio
import random
import time
from typing import NamedTuple

from bench.servers import LOOPBACK


class Answer(NamedTuple):
    due: float
    """Seconds from the start."""
    wait: float
    status: int
    """0 if the caller gave up, or the connection failed."""


class _Caller(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport, self.answer, self.data = transport, None, b""

    def data_received(self, data):
        self.data += data
        head, end, body = self.data.partition(b"\r\n\r\n")
        if end and len(body) >= int(head.lower().partition(b"content-length: ")[2].split()[0]):
            self.data = b""
            self.end(int(head[9:12]))

    def connection_lost(self, error):
        self.end(0)

    def end(self, status):
        if self.answer and not self.answer.done():
            self.answer.set_result(status)


async def offer(
    port: int, rate: float, seconds: float, timeout_s: float, keep_alive: bool = False, path: str = "/"
) -> list[Answer]:
    loop, answers, idle = asyncio.get_running_loop(), [], []
    request = f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode()

    async def call(due: float) -> None:
        status, caller = 0, None
        try:
            async with asyncio.timeout(due + timeout_s - time.monotonic()):
                while idle and idle[-1].transport.is_closing():
                    idle.pop()
                caller = idle.pop() if idle else (await loop.create_connection(_Caller, LOOPBACK, port))[1]
                caller.answer = loop.create_future()
                caller.transport.write(request)
                status = await caller.answer
        except OSError:
            pass
        answers.append(Answer(due - start, time.monotonic() - due, status))
        if caller and keep_alive and status:
            idle.append(caller)
        elif caller:
            caller.transport.close()

    arrivals = random.Random(path)
    due = start = time.monotonic()
    async with asyncio.TaskGroup() as calls:
        while (due := due + arrivals.expovariate(rate)) < start + seconds:
            if (early := due - time.monotonic()) > 0:
                await asyncio.sleep(early)
            calls.create_task(call(due))
    for caller in idle:
        caller.transport.close()
    return answers


def p99_ms(answers: list[Answer], status: int) -> float:
    waits = sorted(answer.wait for answer in answers if answer.status == status)
    return 1000 * waits[int(0.99 * len(waits))] if waits else 0.0
