"""Applications of known capacity, served by uvicorn: `python -m bench.apps KIND PORT [gated [AGENT_PORT]]`."""

import asyncio
import contextlib
import sys
import time
from collections.abc import Iterator

import uvicorn

from bench.servers import LOOPBACK, Server, free_port, started
from seawall.asgi import Gate


def burn(seconds):
    done = time.thread_time() + seconds
    while time.thread_time() < done:
        pass


def plain(work):
    async def app(scope, receive, send):
        await work(scope["path"])
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"2")]})
        await send({"type": "http.response.body", "body": b"ok"})

    return app


def cpu(seconds, before=0.0, after=0.0):
    async def work(path):
        if path != "/quick":
            if before:
                await asyncio.sleep(before)
            burn(seconds)
            if after:
                await asyncio.sleep(after)

    return plain(work)


def pool(size, seconds):
    places = asyncio.Semaphore(size)

    async def work(path):
        if path not in ("/quick", "/ready"):
            async with places:
                await asyncio.sleep(seconds)

    return plain(work)


def threads():
    from fastapi import FastAPI

    app = FastAPI()

    @app.get("/")
    def blocking():
        time.sleep(0.2)

    return app


KINDS = {
    "cpu-20ms": lambda: cpu(0.02),
    "cpu-2ms": lambda: cpu(0.002),
    "wait-then-cpu": lambda: cpu(0.02, before=0.01),
    "cpu-then-wait": lambda: cpu(0.02, after=0.03),
    "pool-200ms": lambda: pool(10, 0.2),
    "pool-2s": lambda: pool(100, 2),
    "roomy-2s": lambda: pool(10_000, 2),
    "threads": threads,
}


@contextlib.contextmanager
def serving(kind: str, gated: bool, port: int = 0, agent_port: int = 0) -> Iterator[Server]:
    port = port or free_port()
    gate = ["gated", str(agent_port)] if gated else []
    with started([sys.executable, "-m", __name__, kind, str(port), *gate], port) as server:
        yield server


if __name__ == "__main__":
    kind, port, *gated = sys.argv[1:]
    app = Gate(KINDS[kind](), agent_port=int(gated[-1]) or None) if gated[1:] else KINDS[kind]()
    uvicorn.run(Gate(app) if len(gated) == 1 else app, host=LOOPBACK, port=int(port), lifespan="off", log_level="error")
