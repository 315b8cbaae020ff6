"""A TCP proxy between a client and its node, for the faults that a network has."""

import asyncio


class Proxy:
    def __init__(self, port):
        self.connections = 0
        self.accepted_at = []
        self.refusing = False
        self.dropping_replies = False
        """While set, a reply is thrown away and its connection cut."""
        self.dropping_from = None
        """The same, for the next reply that starts with these bytes."""
        self.losing = None
        """The next reply that holds these bytes is thrown away, and nobody is told."""
        self.silent = False
        """While set, nothing passes, and nobody is told."""
        self._target = port
        self._writers = set()
        self._tasks = set()

    @property
    def url(self):
        return f"seawall://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"

    def cut(self):
        for writer in self._writers:
            writer.transport.abort()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0, backlog=1024)
        return self

    async def __aexit__(self, *exception):
        self._server.close()
        self.cut()
        await asyncio.gather(*self._tasks)

    async def _serve(self, client_reader, client):
        self.accepted_at.append(asyncio.get_running_loop().time())
        self._tasks.add(asyncio.current_task())
        self._writers.add(client)
        try:
            if not self.refusing:
                self.connections += 1
                node_reader, node = await asyncio.open_connection("127.0.0.1", self._target)
                self._writers.add(node)
                await asyncio.gather(self._pipe(client_reader, node, False), self._pipe(node_reader, client, True))
        except OSError:
            pass
        finally:
            client.transport.abort()

    async def _pipe(self, reader, writer, from_node):
        try:
            while data := await reader.read(1 << 16):
                if from_node and self.dropping_replies and data.startswith(b"*2\r\n:"):
                    self.dropping_replies = False
                    self.cut()
                elif from_node and self.dropping_from and data.startswith(self.dropping_from):
                    self.dropping_from = None
                    self.cut()
                elif from_node and self.losing and self.losing in data:
                    self.losing = None
                elif not self.silent:
                    writer.write(data)
                    await writer.drain()
        except OSError:
            pass
        finally:
            if not self.silent:
                writer.transport.abort()
