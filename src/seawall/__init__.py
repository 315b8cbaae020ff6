"""Seawall: shared maps and live feeds that stay fast when a receiver is slow."""
