"""Opens the engine that a node's settings name."""

import contextlib
import os
from pathlib import Path
from typing import Any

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
    max_memory = settings.max_memory or _memory_available() // 2
    return Bounds(max_memory=max_memory, **_given(settings, *LogBounds.__struct_fields__))


def _given(settings: Settings, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(settings, name)) is not None}


def _memory_available() -> int:
    """The machine's memory, or the container's limit if that is less."""
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with contextlib.suppress(OSError, ValueError):
        memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return memory
