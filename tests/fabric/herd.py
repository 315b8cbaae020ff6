"""One process of a herd: `python -m tests.fabric.herd URL CALLERS LEASE`. It says what it does, a line at a time."""

import asyncio
import os
import sys

import seawall


async def main(url, callers, lease):
    async with seawall.connect(url, dead_after=60) as fabric:

        @fabric.cached(600, lease=float(lease), timeout=30)
        async def load() -> int:
            print("loading", flush=True)
            await asyncio.to_thread(sys.stdin.readline)
            return os.getpid()

        calls = asyncio.gather(*(load() for _ in range(int(callers))))
        await asyncio.sleep(0)
        print("calling", flush=True)
        print("got", *set(await calls), flush=True)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
