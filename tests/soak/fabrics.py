"""The two fabrics, each with what all its users share: a client, seeded choices, and whether a fault is under way."""

import asyncio
import contextlib
import itertools
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import seawall
from bench.lan import DATAGRAM_FLAGS, NODE, TOKEN
from seawall.cluster.supervise.config import NODE_TIMEOUT_S
from tests.support.cluster import ValkeyCluster
from tests.support.processes import NodeProcess

TIMEOUT = 60

# All that is kept is kept briefly, so that the steady state comes within minutes.
SETTINGS = """
history_age = "10s"
history_bytes = "512KB"
spool_age = "2m"
durable_expiry = "45s"
feed_memory = "4MB"

[[rules]]
allow_block = true

[[rules]]
role = "browser"
allow_block = true
"""
EMBEDDED_LOG_BYTES = "64MB"
"""Far more than the logs hold. It makes segments and the gaps between checkpoints a quarter of their usual size."""
VALKEY = {"repl-backlog-size": "2mb", "auto-aof-rewrite-min-size": "8mb"}


class Disturbances:
    """Tells whether something may have been struck since a `mark`."""

    def __init__(self):
        self.mark = 0  # odd while one is under way

    def since(self, mark):
        return mark != self.mark or mark % 2 == 1

    @contextlib.contextmanager
    def one(self):
        self.mark += 1
        yield
        self.mark += 1


class Fabric:
    """Only its last node is ever killed."""

    def __init__(self, name, nodes, seed, cluster=None):
        self.name, self.nodes, self.cluster, self._seed = name, nodes, cluster, seed
        self.client = None
        self.faults, self.kills = Disturbances(), {node: Disturbances() for node in nodes}
        self.counts = Counter()
        self.ending = asyncio.Event()
        self.serial = itertools.count()

    def rng(self, user):
        return random.Random(f"{self._seed} {self.name} {user}")

    def connect(self):
        url = "seawall://" + ",".join(f"{NODE}:{node.port}" for node in self.nodes)
        return seawall.connect(url, token=TOKEN, timeout=TIMEOUT, dead_after=TIMEOUT)

    async def rest(self, seconds):
        """Returns whether the run goes on."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.ending.wait()
        return not self.ending.is_set()


@contextlib.contextmanager
def both(folder, seed):
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(ValkeyCluster(folder / "cluster", node_timeout=NODE_TIMEOUT_S, config=VALKEY))
        nodes = []
        for number, engine in enumerate(("embedded", cluster.url, cluster.url)):
            flags = *DATAGRAM_FLAGS, "--multicast-groups", f"239.255.{73 + number}.0/24", "--engine", engine
            if engine == "embedded":
                flags += "--log-bytes", EMBEDDED_LOG_BYTES
            nodes.append(NodeProcess(folder / f"node{number}", *flags, config=SETTINGS))
            stack.callback(nodes[-1].kill)
        with ThreadPoolExecutor() as threads:
            list(threads.map(NodeProcess.start, nodes))
        yield Fabric("embedded", nodes[:1], seed), Fabric("valkey", nodes[1:], seed, cluster)
