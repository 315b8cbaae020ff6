"""A bare socket to a node, for what no client library would send."""

import socket

import hiredis


def packed(*commands):
    return b"".join(
        hiredis.pack_command(tuple(command.split() if isinstance(command, str) else command)) for command in commands
    )


class Raw:
    def __init__(self, port, small_buffer=False):
        self.socket = socket.socket()
        if small_buffer:
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        self.socket.settimeout(30)
        self.socket.connect(("127.0.0.1", port))
        self._reader = hiredis.Reader()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.socket.close()

    def send(self, *commands):
        self.socket.sendall(packed(*commands))

    def reply(self):
        """The next reply, an error as its text, or `EOFError`."""
        while (reply := self._reader.gets()) is False:
            try:
                data = self.socket.recv(1 << 20)
            except ConnectionResetError:
                data = b""
            if not data:
                raise EOFError
            self._reader.feed(data)
        return str(reply) if isinstance(reply, hiredis.ReplyError) else reply

    def call(self, command):
        self.send(command)
        return self.reply()

    def rest(self):
        """All the bytes until the node closes the connection."""
        return b"".join(iter(lambda: self.socket.recv(1 << 20), b""))

    def go_native(self, client=b"client-one", silence=60_000):
        self.call("HELLO 3")
        assert b"max_value" in self.call([b"SW.HELLO", 1, client, 0, silence])
        return self


def info(port, field):
    with Raw(port) as raw:
        return int(raw.call("INFO").split(f"\n{field}:".encode())[1].split()[0])
