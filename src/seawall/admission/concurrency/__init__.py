"""The gate: an adaptive limit on requests in flight, and the queue in front of it."""
