"""Opens the engine that a node's settings name."""

from typing import Any

from seawall.engine import memory
from seawall.engine.bounds import Bounds, LogBounds
from seawall.engine.contract import Engine
from seawall.engine.embedded import EmbeddedEngine
from seawall.server.settings import Settings


async def open_engine(settings: Settings) -> Engine:
    if not settings.engine:
        return EmbeddedEngine(settings.data, bounds_of(settings))
    from seawall.engine.valkey.engine import ValkeyEngine  # a node on the embedded engine is spared its memory

    engine = ValkeyEngine(settings.valkey, settings.feed_memory)
    await engine.open(_given(settings, "copies", *LogBounds.__struct_fields__))
    return engine


def bounds_of(settings: Settings) -> Bounds:
    max_memory = settings.max_memory or memory.available() // 2
    return Bounds(max_memory=max_memory, **_given(settings, *LogBounds.__struct_fields__))


def _given(settings: Settings, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(settings, name)) is not None}
