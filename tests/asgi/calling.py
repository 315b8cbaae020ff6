"""Calls an ASGI application in this loop, as a server would."""

import asyncio
import json


class Call:
    def __init__(self, app, path="/", headers=(), client="192.0.2.1", method="GET", body=(b"",), **scope):
        self.inbox, self.sent = asyncio.Queue(), []
        for number, part in enumerate(body, 1):
            self.inbox.put_nowait({"type": "http.request", "body": part, "more_body": number < len(body)})
        headers = [(name.encode(), value.encode()) for name, value in dict(headers).items()]
        scope = {"type": "http", "method": method, "path": path, "headers": headers, "client": (client, 1)} | scope
        self.task = asyncio.create_task(app(scope, self.inbox.get, self._send))

    async def _send(self, message):
        self.sent.append(message)

    def __await__(self):
        yield from self.task
        return self

    @property
    def status(self):
        return self.sent[0]["status"]

    @property
    def headers(self):
        return {name.decode(): value.decode() for name, value in self.sent[0]["headers"]}

    @property
    def text(self):
        return b"".join(message.get("body", b"") for message in self.sent).decode()

    @property
    def json(self):
        return json.loads(self.text)


class App:
    """`/hold` waits for `go`, `/stream` does so after it has begun to answer, and every route echoes its body."""

    def __init__(self):
        self.go, self.seen = asyncio.Event(), []

    async def __call__(self, scope, receive, send):
        path, body = scope["path"], b""
        self.seen.append(scope)
        if scope["type"] == "websocket":
            await send({"type": "websocket.accept"})
            await self.go.wait()
            return
        if path == "/raise":
            raise RuntimeError("the application failed")
        while True:
            message = await receive()
            body += message["body"]
            if not message["more_body"]:
                break
        if path == "/hold":
            await self.go.wait()
        await send({"type": "http.response.start", "status": 400 if path == "/ready" else 200, "headers": []})
        if path == "/stream":
            await self.go.wait()
        await send({"type": "http.response.body", "body": body})


async def statuses(app, count, **options):
    return [(await Call(app, **options)).status for _ in range(count)]
