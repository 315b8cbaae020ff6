"""`seawall serve` with one fault put in, which the first argument names. The other arguments are the command's."""

import asyncio
import sqlite3
import sys
import threading
import warnings
from functools import partial

from seawall import cli
from seawall.server import engines, server
from seawall.server.process import running


def announce():
    print("the fault has begun", flush=True)


def endless_query(*arguments):
    """One call into C that never returns, so Python runs no signal handler either."""
    announce()
    query = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT count(*) FROM n"
    sqlite3.connect(":memory:").execute(query).fetchone()


def fail():
    raise RuntimeError("put in by a test")


def once_listening(action):
    listen = server.Server.listen

    async def listen_then_act(*arguments):
        url = await listen(*arguments)
        asyncio.get_running_loop().call_later(0.05, action)
        return url

    server.Server.listen = listen_then_act


def failing_callbacks():
    loop = asyncio.get_running_loop()
    for _ in range(100):
        loop.call_soon(fail)
    warnings.warn("a library's warning", stacklevel=1)
    loop.call_soon(announce)


def flood_the_log():
    for number in range(3000):
        running.log.warning("line %d %s", number, "x" * 1000)
    announce()


if __name__ == "__main__":
    match sys.argv.pop(1):
        case "loading":
            engines.EmbeddedEngine = endless_query
        case "starting":
            engines.EmbeddedEngine = lambda *arguments: fail()
        case "stuck":
            running.run = partial(running.run, stop_within_s=0.5)
            once_listening(endless_query)
        case "callbacks":
            once_listening(failing_callbacks)
        case "thread":
            once_listening(threading.Thread(target=fail, name="essential").start)
        case "flood":
            once_listening(flood_the_log)
    cli.main()
