"""Watches the shards' memory, and evicts when it runs short."""
