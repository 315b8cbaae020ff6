"""Seawall: shared maps and live feeds that stay fast when a receiver is slow."""

from seawall import sync
from seawall.admission.rates import Verdict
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
    Deleted,
    DurableInfo,
    HotSpot,
    Loss,
    Message,
    Put,
    ReceiverInfo,
    Reset,
    Synced,
    Undecodable,
)

__all__ = [
    "ALERTS",
    "Alert",
    "Closed",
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
    "ProtocolError",
    "Put",
    "ReceiverInfo",
    "Reset",
    "StorageError",
    "Synced",
    "TakenOver",
    "TooSlow",
    "Topic",
    "Unavailable",
    "Undecodable",
    "Verdict",
    "connect",
    "sync",
]
