"""Admission control: rate limits for each caller, an adaptive concurrency limit, and readiness for load balancers."""
