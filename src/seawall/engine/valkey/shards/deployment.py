"""What holds for all of a node's shards."""

import asyncio

from seawall.engine.valkey.net.address import Address, Endpoint


class Deployment:
    """The Valkey that a node uses, as a whole. The layers above keep this current, and each `Shard` reads it."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.clustered = False
        """Whether it is a Valkey Cluster, rather than one standalone primary with its replicas."""
        self.listed_replicas: dict[Endpoint, list[Endpoint]] = {}
        """In a cluster, each primary's replicas, from the latest CLUSTER SLOTS."""
        self.routes_in_doubt = asyncio.Event()
        """Set this when a partition may have moved. `Routes` then asks Valkey again."""
        self.copies = 1
        """How many servers must have a write before it is acknowledged."""
        self.started = False
        """Whether the node has joined its fabric and has not begun to close."""
