import contextlib
import json
from http.client import HTTPConnection

from websockets.sync.client import connect

from tests.support.waiting import TIMEOUT_S


@contextlib.contextmanager
def opened(port, method, path, body=None, **headers):
    """The response, unread. Underscores in headers' names stand for hyphens."""
    with contextlib.closing(HTTPConnection("127.0.0.1", port, timeout=TIMEOUT_S)) as connection:
        connection.request(method, path, body, {name.replace("_", "-"): value for name, value in headers.items()})
        with connection.getresponse() as response:
            yield response


def get(port, path, method="GET", body=None, **headers):
    """The status and the body."""
    with opened(port, method, path, body, **headers) as response:
        return response.status, response.read()


def events(response, count):
    """The next events of an SSE response, as `onmessage` would get them: without those that have a name."""
    found = []
    while len(found) < count:
        line = response.readline()
        assert line, f"the stream ended after {found}"
        if line.startswith(b"event: "):
            while response.readline().strip():
                pass
        elif line.startswith(b"data: "):
            found.append(json.loads(line[6:]))
    return found


@contextlib.contextmanager
def websocket(port, path, **options):
    """A feed whose first event has been read, and is its `opening`."""
    with connect(f"ws://127.0.0.1:{port}{path}", proxy=None, open_timeout=TIMEOUT_S, **options) as socket:
        (socket.opening,) = told(socket, 1)
        yield socket


def told(socket, count):
    """The next events of a WebSocket."""
    return [json.loads(socket.recv(TIMEOUT_S)) for _ in range(count)]
