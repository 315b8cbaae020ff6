"""Reads the state of a running cluster, and finds what is wrong with it."""
