"""The demo's node: `seawall serve` in a process of its own, with a temporary folder and a free port.

This module is also that process. It stops when its standard input closes, which happens however the demo ends, and
either of the two removes the folder. So nothing is left behind even if one is killed.
"""

import contextlib
import os
import re
import secrets
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import AsyncIterator, Callable
from functools import partial
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen, TimeoutExpired

from seawall.base import build
from seawall.base.polling import Poll
from seawall.cli import main
from seawall.client.fabric import Fabric, connect
from seawall.errors import Unavailable

_START_SECONDS = 30
_STOP_SECONDS = 5


@contextlib.asynccontextmanager
async def temporary_node(settings: str) -> AsyncIterator[tuple[Callable[[], Fabric], str]]:
    """Runs a node with these TOML `settings`. Yields a function that connects to it, and its dashboard's address."""
    token = secrets.token_hex(16)  # short enough for the address to fit a line
    kept = [name for name in os.environ if not name.startswith("SEAWALL_") or name == build.SWITCH]
    environment = {name: os.environ[name] for name in kept}
    with contextlib.ExitStack() as stack:
        try:
            folder = Path(tempfile.mkdtemp(prefix="seawall-demo-"))
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            (folder / "seawall.toml").write_text(f'port = 0\ndata = "data"\ntoken = "{token}"\n{settings}')
            with (folder / "log").open("wb") as log:
                command = [sys.executable, "-m", __name__, str(folder)]
                node = Popen(command, stdin=PIPE, stdout=DEVNULL, stderr=log, env=environment, start_new_session=True)
        except OSError as error:
            raise Unavailable(f"cannot start the demo's node: {error}") from None
        stack.callback(_stop, node)
        url, dashboard = await _addresses(node, folder / "log")
        yield partial(connect, url, token=token), f"{dashboard}#token={token}"


async def _addresses(node: Popen[bytes], log: Path) -> tuple[str, str]:
    with log.open() as reader:  # a node that fails removes the folder
        said, poll = "", Poll(0.02, _START_SECONDS)
        while True:
            running = node.poll() is None
            said += reader.read()
            url, dashboard = re.search(r"listening on (\S+) ", said), re.search(r"dashboard is at (\S+)\n", said)
            if url and dashboard:
                return url[1], dashboard[1]
            if not (running and await poll.again()):
                break
    cause = said.strip().rpartition("\n")[2].removeprefix("seawall: ")
    raise Unavailable(f"the demo's node did not start: {cause or 'it gave no reason'}")


def _stop(node: Popen[bytes]) -> None:
    try:
        node.communicate(timeout=_STOP_SECONDS)
    except TimeoutExpired:
        node.kill()
        node.wait()


def _serve(folder: Path) -> None:
    def stop_with_the_demo() -> None:
        os.read(0, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # until the node has its own handler
    sys.argv[1:] = "serve", "--config", str(folder / "seawall.toml")
    try:
        threading.Thread(target=stop_with_the_demo, daemon=True).start()
        main()
    finally:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
