"""Counters, rate limiters, leases and schedules that many processes share."""
