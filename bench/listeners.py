"""Python receivers in a process of their own, which check each message and time it.

The process prints a line once they have subscribed. Given on its input how many messages were published, it waits for
each receiver to account for them, and prints what they found as JSON.
"""

import asyncio
import contextlib
import json
import struct
import subprocess
import sys
import time
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import uvloop

import seawall

HEAD = struct.Struct("!Qd")
"""What a payload starts with: its number, and when it was due."""
TOPIC = "datagrams"
TIMEOUT_S = 30


class Listeners:
    def __init__(self, prefix: Sequence[str], url: str, count: int = 1, **options: Any) -> None:
        command = [*prefix, sys.executable, "-m", "bench.listeners", url, str(count), json.dumps(options)]
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen(command, cwd=Path(__file__).parents[1], text=True, **pipes)

    def wait_until_subscribed(self) -> None:
        if (line := self._process.stdout.readline().strip()) != "subscribed":
            raise ChildProcessError(line)

    def findings(self, published: int) -> list[dict[str, Any]]:
        return json.loads(self._process.communicate(f"{published}\n", 2 * TIMEOUT_S)[0])

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()


class Listener:
    def __init__(self) -> None:
        self.next = self.delivered = self.lost = self.misordered = 0
        self.first = self.last = 0.0
        self.delays, self.reasons = array("d"), set[str]()

    async def read(self, feed: Any) -> None:
        async for event in feed:
            if type(event) is seawall.Loss:
                self.lost, self.next = self.lost + event.count, self.next + event.count
                self.reasons.add(event.reason)
                continue
            number, due = HEAD.unpack_from(event.value)
            self.last = now = time.monotonic()
            self.first = self.first or now
            self.delays.append(now - due)
            self.misordered += number != self.next
            self.next, self.delivered = number + 1, self.delivered + 1

    def findings(self, published: int) -> dict[str, Any]:
        delays = sorted(self.delays) or [0.0]
        return {
            "delivered": self.delivered,
            "lost": self.lost,
            "missing": published - self.delivered - self.lost,
            "misordered": self.misordered,
            "seconds": self.last - self.first,
            "reasons": sorted(self.reasons),
            **{name: 1000 * delays[int(share * (len(delays) - 1))] for name, share in (("p50", 0.5), ("p99", 0.99))},
            "max": 1000 * delays[-1],
        }


async def main(url: str, count: int, options: dict[str, Any]) -> None:
    async with contextlib.AsyncExitStack() as stack:
        listeners = [Listener() for _ in range(count)]
        for listener in listeners:
            fabric = await stack.enter_async_context(seawall.connect(url))
            try:
                feed = await fabric.topic(TOPIC, type=bytes).subscribe(**options)
            except seawall.Error as error:
                print(f"{type(error).__name__}: {error}")
                return
            stack.callback(asyncio.create_task(listener.read(feed)).cancel)
        print("subscribed", flush=True)
        published, cpu = int(await asyncio.to_thread(input)), time.process_time()
        deadline = time.monotonic() + TIMEOUT_S
        while any(listener.next < published for listener in listeners) and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        print(json.dumps([listener.findings(published) | {"cpu": cpu} for listener in listeners]))


if __name__ == "__main__":
    uvloop.run(main(sys.argv[1], int(sys.argv[2]), json.loads(sys.argv[3])))
