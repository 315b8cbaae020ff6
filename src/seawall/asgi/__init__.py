"""Seawall inside your own ASGI application."""

from seawall.asgi.feeds import Feeds
from seawall.asgi.gate import Gate

__all__ = ["Feeds", "Gate"]
