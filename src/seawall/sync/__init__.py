"""The client without `await`. Each fabric runs the asyncio client on a thread of its own, and works after a fork."""

from seawall.sync.fabric import Fabric, Map, Topic, connect
from seawall.sync.feed import Feed, Mirror
from seawall.sync.primitives import Counter, Limiter, Ticks

__all__ = ["Counter", "Fabric", "Feed", "Limiter", "Map", "Mirror", "Ticks", "Topic", "connect"]
