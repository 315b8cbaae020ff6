"""Tells a load balancer whether to send requests here, and how many."""
