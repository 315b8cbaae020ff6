"""Queues steps, sends them to the shards as script calls, and confirms the writes."""
