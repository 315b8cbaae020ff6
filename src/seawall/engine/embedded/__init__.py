"""The embedded engine: maps in memory, and every change and log in one SQLite file."""

from seawall.engine.embedded.engine import EmbeddedEngine
from seawall.engine.room import Bounds

__all__ = ["Bounds", "EmbeddedEngine"]
