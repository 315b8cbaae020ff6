"""The usual FastAPI broadcast, from Redis pub/sub to WebSockets: `python -m bench.broadcast PORT REDIS_PORT`."""

import asyncio
import contextlib
import sys

import uvicorn
from fastapi import FastAPI, WebSocket, WebSocketDisconnect
from redis.asyncio import Redis
from redis.asyncio.client import PubSub

from bench.generator import TOPIC
from bench.servers import LOOPBACK


def application(redis_port: int) -> FastAPI:
    sockets: set[WebSocket] = set()

    async def relay(pubsub: PubSub) -> None:
        async for message in pubsub.listen():
            for socket in list(sockets):
                try:
                    await socket.send_text(message["data"])
                except (WebSocketDisconnect, RuntimeError):
                    sockets.discard(socket)

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI):
        async with Redis(host=LOOPBACK, port=redis_port, decode_responses=True) as redis, redis.pubsub() as pubsub:
            await pubsub.subscribe(TOPIC)
            await pubsub.get_message(timeout=None)  # the confirmation
            relaying = asyncio.create_task(relay(pubsub))
            yield
            relaying.cancel()

    app = FastAPI(lifespan=lifespan)

    @app.websocket(f"/subscribe/{TOPIC}")
    async def subscribe(socket: WebSocket) -> None:
        await socket.accept()
        sockets.add(socket)
        async for _ in socket.iter_text():
            pass
        sockets.discard(socket)

    return app


if __name__ == "__main__":
    port, redis_port = map(int, sys.argv[1:])
    uvicorn.run(application(redis_port), host=LOOPBACK, port=port, loop="uvloop", log_level="error")
