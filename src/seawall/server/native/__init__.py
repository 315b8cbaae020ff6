"""Seawall's own protocol, which the Python client speaks."""
