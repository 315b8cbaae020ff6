"""Seawall: shared maps and live feeds that stay fast when a receiver is slow."""

from seawall import sync
from seawall.admission.rates import Verdict
from seawall.client.counter import Counter
from seawall.client.every import Tick, Ticks
from seawall.client.fabric import Fabric, connect
from seawall.client.feed import Feed, FeedStats
from seawall.client.limiter import Limiter
from seawall.client.maps import Map
from seawall.client.mirror import Mirror
from seawall.client.topics import Topic
from seawall.errors import (
    Closed,
    DecodeError,
    Denied,
    Error,
    Full,
    Invalid,
    OutcomeUnknown,
    Overloaded,
    ProtocolError,
    StorageError,
    TakenOver,
    TooSlow,
    Unavailable,
)
from seawall.events import (
    ALERTS,
    Alert,
    BigValue,
    Deleted,
    DurableInfo,
    HotSpot,
    Loss,
    Message,
    PartitionLoad,
    Put,
    ReceiverInfo,
    Reset,
    Synced,
    Traffic,
    Undecodable,
)
from seawall.wire.tickets import ticket

__all__ = [
    "ALERTS",
    "Alert",
    "BigValue",
    "Closed",
    "Counter",
    "DecodeError",
    "Deleted",
    "Denied",
    "DurableInfo",
    "Error",
    "Fabric",
    "Feed",
    "FeedStats",
    "Full",
    "HotSpot",
    "Invalid",
    "Limiter",
    "Loss",
    "Map",
    "Message",
    "Mirror",
    "OutcomeUnknown",
    "Overloaded",
    "PartitionLoad",
    "ProtocolError",
    "Put",
    "ReceiverInfo",
    "Reset",
    "StorageError",
    "Synced",
    "TakenOver",
    "Tick",
    "Ticks",
    "TooSlow",
    "Topic",
    "Traffic",
    "Unavailable",
    "Undecodable",
    "Verdict",
    "connect",
    "sync",
    "ticket",
]
