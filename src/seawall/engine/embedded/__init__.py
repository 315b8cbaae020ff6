"""The embedded engine: maps in memory, and every change and log in one SQLite file."""

from seawall.engine.bounds import Bounds
from seawall.engine.embedded.engine import EmbeddedEngine

__all__ = ["Bounds", "EmbeddedEngine"]
