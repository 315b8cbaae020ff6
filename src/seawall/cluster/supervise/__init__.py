"""Starts Valkey servers, forms them into a cluster, and keeps them running."""
