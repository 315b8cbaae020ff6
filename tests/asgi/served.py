"""A FastAPI application behind a gate, for uvicorn to run."""

import os
import time

from fastapi import FastAPI, WebSocket

from seawall.asgi import Gate

api = FastAPI()


@api.get("/who")
def who():
    return os.environ["NAME"]


@api.get("/busy")
async def busy():
    time.sleep(0.05)


@api.websocket("/echo")
async def echo(socket: WebSocket):
    await socket.accept()
    await socket.send_text(await socket.receive_text())
    await socket.close()


api.add_middleware(
    Gate,
    agent_port=int(os.environ["AGENT_PORT"]),
    rate="1/h",
    key=lambda scope: "socket" if scope["type"] == "websocket" else None,
)
