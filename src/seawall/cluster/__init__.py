"""Runs a Valkey Cluster: its servers' settings and processes, forming it, and keeping it up."""
