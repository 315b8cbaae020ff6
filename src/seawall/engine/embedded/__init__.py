"""The embedded engine: maps in memory, and every change and message in one commit log."""

from seawall.engine.embedded.engine import EmbeddedEngine
from seawall.engine.embedded.tuning import Tuning
from seawall.engine.room import Bounds

__all__ = ["Bounds", "EmbeddedEngine", "Tuning"]
