"""Seawall inside your own ASGI application."""

from seawall.asgi.gate import Gate

__all__ = ["Gate"]
