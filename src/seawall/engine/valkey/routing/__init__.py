"""Finds which shard has each partition, and keeps pub/sub channels subscribed on that shard."""
