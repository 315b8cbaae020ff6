import contextlib
from http.client import HTTPConnection

from tests.support.waiting import PATIENCE


def get(port, path, method="GET"):
    """The status and the body."""
    with contextlib.closing(HTTPConnection("127.0.0.1", port, timeout=PATIENCE)) as connection:
        connection.request(method, path)
        response = connection.getresponse()
        return response.status, response.read()
